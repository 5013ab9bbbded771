"""The training loop: take a batch, step, report, evaluate, save, obey. All ranks take the same path through it."""

import contextlib
import math

from sweeper.client.channel import Channel
from sweeper.errors import ScorerChanged, ScorerFailed
from sweeper.protocol.folders import AttemptFolder
from sweeper.protocol.messages import Finished, Request
from sweeper.training.checkpoint import Checkpoints, starting_state
from sweeper.training.evaluation.best import BestWeights
from sweeper.training.evaluation.untuned import complete_reference
from sweeper.training.failures import Diverged
from sweeper.training.orders import Order, Orders
from sweeper.training.policy.step import PolicyStepper
from sweeper.training.profiling import profiled
from sweeper.training.reporting import Reporter
from sweeper.training.step import Stepper
from sweeper.training.trial import Trial
from sweeper.training.worker import Worker


def run_trial(worker: Worker, request: Request, folder: AttemptFolder) -> None:
    channel = Channel(folder, speaks=worker.ranks.is_first)
    trial = Trial(worker, request, channel, starting_state(request, folder, worker.ranks))
    stepper = PolicyStepper(trial) if trial.settings.task.learns_from_rewards else Stepper(trial)
    with contextlib.closing(stepper):
        ending = TrainingLoop(trial, stepper, channel).run()
    worker.ranks.barrier()
    channel.send(ending)


class TrainingLoop:
    def __init__(self, trial: Trial, stepper: Stepper, channel: Channel) -> None:
        self.trial = trial
        self.stepper = stepper
        self.reporter = Reporter(trial, channel)
        self.best = BestWeights(trial, self.reporter)
        self.checkpoints = Checkpoints(trial, channel, self.best)
        self.orders = Orders(channel, trial.ranks, self.checkpoints.is_due)

    def run(self) -> Finished:
        try:
            order = self.resume() if self.trial.request.checkpoint else self.begin()
            if order.goes_on:
                order = self.train()
        except Diverged as error:
            return Finished("diverged", reason=str(error))
        if order == Order.COMPLETE:
            return self.best.finish()
        return Finished("paused" if order == Order.PAUSE else "stopped")

    def train(self) -> Order:
        """Takes steps until the trial is complete or the driver ends it, and returns the order that ended it."""
        trial = self.trial
        with profiled(trial) as profile_step:
            while True:
                self.step()
                profile_step()
                if not (self.reporter.is_due() or trial.is_evaluation_due()):
                    continue  # the host stays ahead of the device, and hears nothing from it until the next report
                self.reporter.report_steps()
                order = self.orders.next()
                if trial.is_evaluation_due() and not order.is_final:
                    order = self.evaluate(order)
                self.checkpoints.save_if_needed(order)
                if not order.goes_on:
                    return order
                self.stepper.make_sure_that_all_steps_fit()
                self.stepper.compile_if_it_repays(self.reporter.step_seconds)

    def step(self) -> None:
        try:
            self.reporter.add(self.stepper.step())
        except ScorerFailed:  # once the reward is fixed, the trial goes on from the step before
            if self.reporter.unreported:
                self.reporter.report_steps()
            if self.trial.state.step:
                self.checkpoints.save()
            self.trial.ranks.barrier()
            raise

    def evaluate(self, order: Order) -> Order:
        """Scores the present weights and keeps them if they are the best. Returns the order that then holds."""
        self.checkpoints.save_before_evaluating()
        try:
            evaluation = self.trial.evaluate(saved_answers=self.checkpoints.answers_file())
        except (ScorerFailed, ScorerChanged):
            self.checkpoints.save(unevaluated=True)  # once the scorer is fixed, the trial goes on from here
            self.trial.ranks.barrier()
            raise
        order = self.orders.after(evaluation, order)
        if order == Order.STOP:
            return order
        if not all(map(math.isfinite, evaluation.metrics.values())):
            raise Diverged(f"the eval loss became {evaluation.metrics['eval_loss']}")
        self.best.consider(evaluation.metrics)
        if self.trial.is_at_last_step():
            return Order.COMPLETE
        return order

    def begin(self) -> Order:
        """Starts a new trial. Fresh adapters change nothing, so its model is still the untuned one."""
        self.trial.worker.find_shortcuts(self.trial.engine)
        self.reporter.started()
        if not complete_reference(self.trial, self.orders.allow_going_on):
            return Order.PAUSE
        if self.trial.request.measure_baseline:
            self.best.untuned_scores = self.reporter.baseline()
        self.checkpoints.restart_clock()
        return Order.GO_ON

    def resume(self) -> Order:
        """Goes on from a checkpoint, with the evaluation of its step if that was cut off."""
        if not complete_reference(self.trial, self.orders.allow_going_on):
            return Order.PAUSE
        self.checkpoints.load()
        self.trial.worker.find_shortcuts(self.trial.engine)
        self.reporter.started()
        self.checkpoints.restart_clock()
        if not self.checkpoints.resumed_unevaluated:
            return Order.GO_ON
        order = self.evaluate(Order.GO_ON)
        self.checkpoints.save_if_needed(order)
        return order
