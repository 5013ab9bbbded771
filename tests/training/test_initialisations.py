"""An adapter whose initialisation changed its base model is refused, and each fix that is named gives its model."""

import json
import typing
from pathlib import Path

import pytest

import sweeper
from sweeper.api.data import prepare_data
from sweeper.data.prepared import Prepared
from sweeper.session.studies import open_for_run
from sweeper.spec import load_spec
from sweeper.store.database import Database, choose_url
from tests.support import tiny
from tests.support.commands import cli, write_spec

CHANGE_THE_BASE = ["pissa", "pissa_niter_4", "olora", "loftq", "corda", "astra", "lora_ga"]
KEEP_THE_BASE = [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"]


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def adapted(folder, initialisation, **settings):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=initialisation, **settings)
    return peft.get_peft_model(load(folder), config)


def train(model):
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)


def logits(model):
    import torch

    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(3, 20)[None]).logits.numpy()


def as_sweeper_starts_from(base, adapter):
    import torch

    from sweeper.spec.trial import TrialSettings
    from sweeper.training.modeling.chaining import EarlierAdapter

    spec = spec_for(base, adapter)
    kept = prepare_data(spec).adapter
    model = load(base)
    EarlierAdapter(kept, model).apply(TrialSettings.of(load_spec(spec), {}), torch.device("cpu"))
    return model


def spec_for(base, adapter):
    rows = tiny.write_jsonl("rows.jsonl", tiny.pairs(20))
    return tiny.spec_for(base, rows, model={"adapter": adapter, "quantization": "none"})


def edit_config(folder, **changes):
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_every_initialisation_of_peft_is_tried_here():
    import peft

    named = typing.get_args(typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[1])
    assert {name.replace("[number of iters]", "4") for name in named} <= {*CHANGE_THE_BASE, *KEEP_THE_BASE}


@pytest.mark.parametrize("initialisation", [*CHANGE_THE_BASE, "OLoRA", "a_later_one"])
def test_an_adapter_that_needs_a_changed_base_is_refused_before_any_training(models, initialisation):
    adapted(models("mistral"), True).save_pretrained("theirs")
    edit_config("theirs", init_lora_weights=initialisation)
    as_name = tiny.spec_for("./theirs", tiny.write_jsonl("rows.jsonl", tiny.pairs(20)))
    for spec in (spec_for(models("mistral"), "./theirs"), as_name):
        for command in ("check", "run"):
            said = cli(command, write_spec(spec), code=2).stderr
            assert f"was initialised by {initialisation}" in said
            assert "merge_and_unload()" in said
    assert not Path("sweeps/tiny/trials").exists()


def test_a_variant_of_lora_that_cuts_its_base_is_refused(models):
    import peft

    adapted(models("mistral"), True, kasa_config=peft.KasaConfig()).save_pretrained("theirs")
    assert "uses kasa_config" in cli("check", write_spec(spec_for(models("mistral"), "./theirs")), code=2).stderr


@pytest.mark.filterwarnings("ignore:.*eva")
@pytest.mark.parametrize("initialisation", KEEP_THE_BASE)
def test_any_other_initialisation_gives_the_model_that_was_trained(models, initialisation):
    theirs = adapted(models("mistral"), initialisation)
    train(theirs)
    theirs.save_pretrained("theirs")
    assert logits(as_sweeper_starts_from(models("mistral"), "./theirs")) == pytest.approx(logits(theirs), abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*changes the base weights")
@pytest.mark.parametrize("initialisation", ["pissa", "olora"])
def test_both_fixes_give_the_model_that_was_trained(models, initialisation):
    import peft

    theirs = adapted(models("mistral"), initialisation)
    theirs.save_pretrained("initial")
    edit_config("initial", init_lora_weights=True)
    train(theirs)
    expected = pytest.approx(logits(theirs), abs=1e-4)
    theirs.save_pretrained("theirs")
    with pytest.raises(sweeper.InputError, match=r"(?s)Load it with PEFT.*path_initial_model_for_weight_conversion"):
        prepare_data(spec_for(models("mistral"), "./theirs"))
    assert logits(peft.PeftModel.from_pretrained(load(models("mistral")), "theirs").merge_and_unload()) == expected
    theirs.save_pretrained("plain", path_initial_model_for_weight_conversion=str(Path("initial").absolute()))
    assert logits(as_sweeper_starts_from(models("mistral"), "./plain")) == expected


def test_a_study_that_began_from_such_an_adapter_trains_no_further(models):
    adapted(models("mistral"), True).save_pretrained("theirs")
    spec = load_spec(spec_for(models("mistral"), "./theirs"))
    _, setup = open_for_run(spec, Path.cwd(), Database(choose_url(None)), None, print, purpose="submit")
    (variant,) = setup.variants.values()
    tokens = Prepared(variant.data_path)
    edit_config(tokens.adapter, init_lora_weights="pissa")
    tokens.save_manifest()
    said = cli("resume", "tiny", code=2).stderr
    assert "was initialised by pissa" in said
    assert "Start another with --set study=NAME" in said
    assert cli("trials", "tiny", "--json").stdout.strip() == "[]"
