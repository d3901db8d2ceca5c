import pytest

import fedplat
from tests.browser import CHROMIUM, browser


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
@pytest.mark.slow
def test_the_page_in_a_browser():
    name = "<img src=x onerror=alert(1)> $x^$"
    base = {"rounds": 2, "data.clients": 6, "model": "linear", "evaluate": {"target_accuracy": 0.2, "holdout": 0.2}}
    variants = [{"name": "fedavg"}, {"name": name, "set": {"train.lr": 1e9}}]
    suite = {"description": name, "base": base, "axes": {"fleet.dropout": [0, 0.3]}, "variants": variants}
    result = fedplat.bench(suite | {"seeds": [0, 1]}, jobs=0)
    assert {path.name for path in result.path.glob("figures/*")} == {
        f"{figure}.{kind}" for figure in ("heat-map", "setting-1", "setting-2") for kind in ("svg", "pdf")
    }
    with browser() as page:
        page.open(result.path / "report.html")
        assert page.value("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 3
        assert name in page.value("[...document.querySelectorAll('th')].map(cell => cell.innerText)")
        assert "2 diverged" in page.value("document.body.innerText")
        assert page.value("document.querySelector('summary').click(), document.querySelector('details').open") is False
        page.call("Emulation.setDeviceMetricsOverride", width=400, height=800, deviceScaleFactor=1, mobile=False)
        assert page.value("document.documentElement.scrollWidth") <= 400
        assert {sent["request"]["url"][:5] for sent in page.seen("Network.requestWillBeSent")} <= {"file:", "data:"}
        assert page.seen("Log.entryAdded") == []
