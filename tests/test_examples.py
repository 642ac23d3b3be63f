"""Run the doctests of the public API."""

import doctest

import pytest

import napari_covid_severity as package

PUBLIC_NAMES = [name for name in package.__all__ if not name.endswith("Error")]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(PUBLIC_NAMES))
def test_public_name_has_passing_doctest(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {other: getattr(package, other) for other in package.__all__}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(namespace[name], globs=namespace):
        runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
