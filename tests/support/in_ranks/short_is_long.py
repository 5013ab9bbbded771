"""Makes any study long enough for `compile: auto`."""


def install():
    from sweeper.training.compiling import worth

    worth.LEAST_SECONDS["cpu"] = 1e-3
