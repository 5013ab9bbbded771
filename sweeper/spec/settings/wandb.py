"""The `wandb` section."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from sweeper.spec.values import Section, Text, Texts, either


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` is online with a key and a server, else offline. W&B's own switches, `$WANDB_MODE` and the settings
    file that `wandb offline` and `wandb disabled` write, [always hold](wandb.md)."""
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$"), either("a name without / \\ # ? % or :")] = "sweeper"
    """The W&B project. A study is a group in it."""
    entity: Text | None = None
    """The W&B team or user."""
    tags: Annotated[Texts, AfterValidator(lambda tags: [tag[:64] for tag in tags])] = Field(default=[])
    """Added to every run."""
    answers: bool = False
    """Publish the table of answers, which holds eval prompts and their references."""
