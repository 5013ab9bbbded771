"""Shows a study as a small HTML table, for notebooks."""

from collections.abc import Sequence

import jinja2

from sweeper.results import data_warnings
from sweeper.store.records import StudyRecord, TrialRecord
from sweeper.store.views import contenders, past_limit, winner_of
from sweeper.wording import printable, score_text, value_text

MOST_ROWS = 30
# A notebook would take text between dollar signs for mathematics.
_TABLE = """<table class="tex2jax_ignore mathjax_ignore"><caption>{{ caption }}</caption>
<thead><tr>{% for title in titles %}<th>{{ title }}</th>{% endfor %}</tr></thead><tbody>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}</tbody></table>
{%- if warnings %}<ul class="tex2jax_ignore mathjax_ignore">
{% for line in warnings %}<li>{{ line }}</li>{% endfor %}</ul>{% endif %}"""


def study_table(study: StudyRecord, trials: Sequence[TrialRecord]) -> str:
    """Returns a table with the running trials first, and then the best."""
    winner = winner_of(study, trials)
    shown = _in_order(study, trials)[:MOST_ROWS]
    names = list(dict.fromkeys(name for trial in shown for name in trial.params))
    titles = ["trial", "state", study.spec.sweep.metric, "progress", *names, "note"]
    rows = [_row(study, trial, names, is_winner=trial is winner) for trial in shown]
    caption = f"{study.name}: {len(trials)} trials"
    if len(shown) < len(trials):
        caption += f", of which {len(shown)} are shown"
    page = jinja2.Environment(autoescape=True, finalize=printable).from_string(_TABLE)
    return page.render(caption=caption, titles=titles, rows=rows, warnings=data_warnings.lines(study))


def note_on(study: StudyRecord, trial: TrialRecord) -> str:
    """Returns one line on why the trial cannot win, or else on why it is in its state."""
    note = past_limit(study, trial) or trial.reason or ""
    return note.partition("\n")[0]


def _in_order(study: StudyRecord, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
    running = [trial for trial in trials if trial.state == "running"]
    by_number = {trial.number: trial for trial in (*running, *contenders(study, trials), *trials)}
    return list(by_number.values())


def _row(study: StudyRecord, trial: TrialRecord, names: Sequence[str], is_winner: bool) -> list[str]:
    state: str = trial.state
    if is_winner:
        state = "winner"
    elif trial.parked:
        state = "parked"
    score = trial.value
    if score is None and trial.history:
        score = trial.history[-1].scores.get(study.spec.sweep.metric)
    values = [value_text(trial.params.get(name, "")) for name in names]
    return [str(trial.number), state, score_text(score), f"{trial.progress:.0%}", *values, note_on(study, trial)]
