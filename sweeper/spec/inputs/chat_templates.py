"""The chat templates that `model.chat_template` can name: two of our own, and the real ones that TRL ships."""

import re
from importlib.util import find_spec
from pathlib import Path

_BUILT_IN = {
    "plain": (
        "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
        "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}
_MARKER = re.compile(r"""<[|｜][^<>\s'"]+>|<[^<>\s'"]+[|｜]>|<(?:start|end)_of_\w+>""")  # noqa: RUF001


def _trl_templates() -> dict[str, Path]:
    """Returns TRL's template files by name. TRL is not imported, since that would bring torch."""
    trl = find_spec("trl")
    if trl is None or not trl.origin:
        return {}
    folder = Path(trl.origin).with_name("chat_templates")
    return {file.stem: file for file in folder.glob("*.jinja")}


def names() -> list[str]:
    return [*_BUILT_IN, *sorted(_trl_templates())]


def named(name: str) -> str | None:
    """Returns the Jinja text of the template with this name, or None if there is none."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if file := _trl_templates().get(name):
        return file.read_text(encoding="utf-8")
    return None


def markers_in(source: str) -> list[str]:
    """Returns the special tokens that a template writes, such as `<|im_start|>`, each once."""
    return list(dict.fromkeys(_MARKER.findall(source)))
