"""A study as a small HTML table, for notebooks."""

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
    """Running trials first, and then the best."""
    metric, winner = study.spec.sweep.metric, winner_of(study, trials)
    order = [*(trial for trial in trials if trial.state == "running"), *contenders(study, trials), *trials]
    shown = list({trial.number: trial for trial in order}.values())[:MOST_ROWS]
    names = list(dict.fromkeys(name for trial in shown for name in trial.params))
    rows = [
        [
            str(trial.number),
            "winner" if trial is winner else "parked" if trial.parked else trial.state,
            score_text(trial.history[-1].scores.get(metric) if trial.value is None and trial.history else trial.value),
            f"{trial.progress:.0%}",
            *(value_text(trial.params.get(name, "")) for name in names),
            (past_limit(study, trial) or trial.reason or "").partition("\n")[0],
        ]
        for trial in shown
    ]
    caption = f"{study.name}: {len(trials)} trials" + f", of which {len(shown)} are shown" * (len(shown) < len(trials))
    page = jinja2.Environment(autoescape=True, finalize=printable).from_string(_TABLE)
    titles = ["trial", "state", metric, "progress", *names, "note"]
    return page.render(caption=caption, titles=titles, rows=rows, warnings=data_warnings.lines(study))
