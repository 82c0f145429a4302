"""`help()` and `inspect.signature` describe all that is public, the Cython classes included."""

import inspect
import pydoc

import pytest

import ngpnet
import ngpnet.operators

MODULES = (ngpnet, ngpnet.operators, ngpnet.instant_ngp)
PUBLIC = [getattr(module, name) for module in MODULES for name in module.__all__]


def members(public):
    """Those of a class that are ours: an exception also has Python's."""
    names = dir(public) if inspect.isclass(public) else []
    return {
        name: getattr(public, name)
        for name in names
        if not name.startswith("_") and not hasattr(Exception, name)
    }


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_help_shows_named_arguments_and_a_description(public):
    methods = {name: member for name, member in members(public).items() if callable(member)}
    page = pydoc.render_doc(public, renderer=pydoc.plaintext)
    for name, function in ({public.__name__: public} | methods).items():
        signature = inspect.signature(function)
        assert not {"args", "kwargs"} & set(signature.parameters), name
        assert f"{name}(" in page and f"{name}(...)" not in page
        assert function.__doc__, name
        assert function.__doc__.splitlines()[0] in page


def test_a_cython_class_has_its_constructors_signature():
    assert str(inspect.signature(ngpnet.Stream)) == "(device=None, *, blocking=True)"
    parameters = inspect.signature(ngpnet.Field).parameters
    assert list(parameters)[:4] == ["n_input_dims", "n_output_dims", "encoding", "network"]
    assert parameters["precision"].default == "float16"


def test_a_cython_method_has_its_signature_once_bound():
    field = ngpnet.Field(1, encoding={"otype": "Identity"}, device="cpu")
    assert str(inspect.signature(field.workspace_bytes)) == "(n, passes=None, *, n_fields=1)"
