"""The chat templates that `model.chat_template` can name: two of our own, and the real ones that TRL ships."""

import re
from importlib.util import find_spec
from pathlib import Path

_OWN = {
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


def _shipped() -> dict[str, Path]:
    """Found without importing TRL, which would bring torch."""
    found = find_spec("trl")
    files = Path(found.origin).with_name("chat_templates").glob("*.jinja") if found and found.origin else ()
    return {file.stem: file for file in files}


def names() -> list[str]:
    return [*_OWN, *sorted(_shipped())]


def named(name: str) -> str | None:
    file = _shipped().get(name)
    return _OWN.get(name) or (file.read_text(encoding="utf-8") if file else None)


def markers_in(source: str) -> list[str]:
    return list(dict.fromkeys(_MARKER.findall(source)))
