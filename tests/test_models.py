import shutil

import pytest
from safetensors.torch import load_file, save_file

from mhrl.engines.settings import EngineSettings
from mhrl.engines.template import Template
from mhrl.errors import InputError
from mhrl.models import load_model
from mhrl.weights import find_weights


def test_a_model_is_keyed_by_content_and_precision_and_not_by_path(tiny, tmp_path):
    copy = shutil.copytree(tiny.folder, tmp_path / "copy")
    assert find_weights("copy", tmp_path, "fp32").key == tiny.key
    assert find_weights("copy", tmp_path, "bf16").key != tiny.key
    (copy / "chat_template.jinja").write_text("another template")
    assert find_weights("copy", tmp_path, "fp32").key != tiny.key


def test_weights_that_are_cut_short_or_incomplete_are_refused(tiny, tmp_path):
    file = shutil.copytree(tiny.folder, tmp_path / "copy") / "model.safetensors"
    tensors = load_file(tiny.folder / file.name)
    del tensors["model.norm.weight"]
    save_file(tensors, file)
    with pytest.raises(InputError, match=r"such as model\.norm\.weight"):
        load_model(file.parent)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be loaded"):
        load_model(file.parent)


@pytest.mark.parametrize("template", [None, "{{ raise_exception('No system role') }}"])
def test_a_template_that_no_harness_could_use_is_refused_at_once(tiny, tmp_path, template):
    file = shutil.copytree(tiny.folder, tmp_path / "copy") / "chat_template.jinja"
    file.write_text(template) if template else file.unlink()
    with pytest.raises(InputError, match="no usable tokenizer and chat template"):
        Template(file.parent, EngineSettings())
