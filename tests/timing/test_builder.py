"""`Transformer.build` acts as a method, and tells a comparison which model it builds."""

import inspect
import pickle
import pydoc
from functools import partial

import tpugraphs as tg
from tpugraphs.programs.transformer.builder import LanguageModel

TINY = tg.Transformer(2, 32, 4, 2, 8, 64, 50)


def test_build_has_the_signature_and_the_help_of_a_method():
    parameters = list(inspect.signature(TINY.build).parameters)
    assert ["self", *parameters] == list(inspect.signature(tg.Transformer.build).parameters)
    assert TINY.build == TINY.build
    for documented in (TINY.build, tg.Transformer.build, tg.Transformer):
        text = pydoc.plain(pydoc.render_doc(documented))
        assert "job: str = 'train'" in text
        assert "Builds one step" in text


def test_a_pickled_partial_keeps_its_model_and_its_keywords():
    build = pickle.loads(pickle.dumps(partial(TINY.build, job="prefill", batch=2)))
    language_model = LanguageModel.of(build)
    assert language_model.model == TINY
    assert language_model.fixed_keywords == {"job", "batch"}
    assert language_model.defaults["batch"] == 2
    _, _, tokens = build(length=8)
    assert tokens == 16


def test_other_functions_and_a_fixed_mesh_leave_no_language_model_to_plan():
    mesh = tg.simulated_mesh(data=1)
    assert LanguageModel.of(lambda mesh=None: TINY.build(mesh)) is None
    assert LanguageModel.of(partial(TINY.build, mesh)) is None
    assert LanguageModel.of(partial(TINY.build, mesh=mesh)) is None
