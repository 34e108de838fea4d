"""The report: its numbers, its words, and the page itself in headless Chromium."""

import json
import re
import shutil
from dataclasses import replace
from html import unescape
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import zakai as zk
from zakai.cli.process import run
from zakai.display.axis import Axis, numeric
from zakai.display.findings import findings
from zakai.display.outlines import TOP, outline
from zakai.display.scene import LEVELS
from zakai.laws import Cauchy, Mixture, Normal, Point
from zakai.laws.on_grid.law import Atoms

EXAMPLES = Path(__file__).parent.parent / "examples"
NILE = [str(EXAMPLES / name) for name in ("nile.toml", "nile.csv")]
PARTS = ["smooth", "fit", "diagnose", "check", "stability"]
HOSTILE = ["</script><script>alert(1)</script>", "\"'><img src=x onerror=alert(1)>", "$\\x^$", "=cmd()", "עברית 1"]
HOSTILE += ["long" * 300]
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


def local_level(y, wander=38.329, scatter=122.878):
    """The Nile's filter and smoother by the textbook recursions: rows × (mean, sd) of each."""
    filtered, (m, P) = [], (1100.0, 300.0**2 - wander**2)
    for value in y:
        P += wander**2
        m, P = m + P / (P + scatter**2) * (value - m), P * scatter**2 / (P + scatter**2)
        filtered.append((m, P))
    smoothed = [filtered[-1]]
    for m, P in filtered[-2::-1]:
        gain, (later, variance) = P / (P + wander**2), smoothed[0]
        smoothed.insert(0, (m + gain * (later - m), P + gain**2 * (variance - P - wander**2)))
    return {"filtered": np.array(filtered) ** [1, 0.5], "smoothed": np.array(smoothed) ** [1, 0.5]}


@pytest.fixture(scope="module")
def nile():
    return zk.report(zk.load_model(NILE[0]), NILE[1])


@pytest.fixture(scope="module")
def flow():
    return np.loadtxt(NILE[1], delimiter=",", skiprows=1, usecols=1)


@pytest.fixture(scope="module")
def hostile():
    """Six dated series, with a missing value, in which every name is dangerous."""
    script, image, dollars, formula, hebrew, long = HOSTILE
    model = zk.Model(
        [script, hebrew],
        parameters={image: zk.Parameter(1.0, fixed=True)},
        drift=lambda x, t, p: -x,
        diffusion=1.0,
        prior=Normal(0, 1),
        observations={dollars: lambda x, t, p: Normal(x[0], 0.5), long: lambda x, t, p: Normal(x.sum(), p[image])},
        data=zk.Layout(time=formula, unit="day", series=image + "s"),
        source=image,
    )
    y = np.random.default_rng(0).normal(size=(2, 30))
    y[0, 7] = np.nan
    dates = np.tile(np.datetime64("2024-02-27") + np.arange(5).astype("timedelta64[D]"), 6)
    data = {formula: dates, image + "s": np.repeat(HOSTILE, 5), dollars: y[0], long: y[1]}
    return zk.report(model, data, skip=["smooth", "stability"], title=script)


@pytest.fixture(scope="module")
def squared():
    """A square hides the state's sign, so the optimal law has two equal peaks and the EKF can hold one at most."""
    sensor = {"y": lambda x, t, p: Normal(x[0] ** 2, 0.3)}
    model = zk.Model("x", drift=lambda x, t, p: -0.1 * x, diffusion=0.3, prior=Normal(0, 2), observations=sensor)
    data = {"t": np.arange(8.0), "y": [np.nan, 4.0, 4.2, 3.9, 4.1, 3.7, 4.0, 4.3]}
    return zk.report(model, data, tol=1e-3, skip=["smooth", "diagnose", "stability"])


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page. Any message, error, dialog or request for another address fails the test."""
    noise, pages = [], []

    def visit(html, **options):
        path = tmp_path / "page.html"
        path.write_text(html, encoding="utf-8")
        pages.append(page := browser.new_page(offline=True, **options))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, noise.append)
        page.on("request", lambda sent: sent.url.startswith((path.as_uri(), "data:")) or noise.append(sent.url))
        page.goto(path.as_uri())
        return page

    visit.noise = noise
    yield visit
    for page in pages:
        page.close()
    assert not noise


def where(page):
    page.locator("#where").wait_for()
    return page.locator("#where").inner_text()


def numbers(page, kind):
    return np.array(page.locator(f".density:visible tr.{kind} td").all_inner_texts(), float)


def curve(page, kind):
    """A drawn density, with its x read from the axis' own labels."""
    frame = page.locator(".density:visible .frame").first
    ticks = frame.locator("text").evaluate_all("all => all.map(t => [t.getAttribute('x'), t.textContent])")
    line = np.polyfit(*np.array([[x[:-1], label.replace("−", "-")] for x, label in ticks], float).T, 1)
    x, y = np.array(re.findall(r"L(\S+) ([^LV]+)", frame.locator(f"path.{kind}").get_attribute("d")), float).T
    x = np.polyval(line, x)
    return x, (100 - y) / np.trapezoid(100 - y, x)


def test_every_control_shows_its_row(nile, flow, visit):
    page, truth = visit(nile.html), local_level(flow)

    def shows(row):
        assert where(page) == f"Row {row + 1}, year = {1871 + row}"
        assert page.locator("[data-column]").inner_text().strip() == f"= {flow[row]:g}"
        for kind, moments in truth.items():
            mean, sd = moments[row]
            expected = [mean, sd, *stats.norm.ppf([0.05, 0.5, 0.95], mean, sd)]
            np.testing.assert_allclose(numbers(page, kind), expected, atol=sd / 150)
            x, density = curve(page, kind)
            np.testing.assert_allclose(density, stats.norm.pdf(x, mean, sd), atol=0.025 * density.max())

    shows(50)
    page.fill("#row", "28")
    shows(28)
    page.click("#later")
    page.press("#row", "ArrowRight")
    shows(30)
    frame = page.locator(".track .frame")
    frame.press("Home")
    page.click("#earlier")
    shows(0)
    label = frame.locator("text", has_text="1940").bounding_box()
    page.mouse.move(label["x"] + label["width"] / 2, label["y"] - 40)
    shows(69)
    assert page.locator("image.filtered").is_visible() and not page.locator("image.smoothed").is_visible()
    page.check("#show-smoothed")
    assert page.locator("image.smoothed").is_visible() and not page.locator("image.filtered").is_visible()


def test_the_policy_stops_a_script_that_is_not_the_pages_own(nile, visit):
    page = visit(nile.html.replace("</main>", "<script>document.title = 'ran'</script></main>"))
    assert where(page) and page.title() == "nile.toml on nile.csv"
    assert "Content Security Policy" in visit.noise.pop().text


def test_on_a_dark_phone_names_stay_text(hostile, visit):
    page = visit(hostile.html, viewport={"width": 360, "height": 700}, has_touch=True, color_scheme="dark")
    where(page)
    assert page.title() == page.inner_text("h1") == HOSTILE[0]
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("option").all_inner_texts()[:4] == HOSTILE[:4]
    page.select_option("#series", index=1)
    assert where(page) == "Row 8, =cmd() = 2024-02-29"
    assert page.locator("[data-column]:visible").first.inner_text().strip() == "= missing"
    page.locator(".track .frame:visible").first.tap(position={"x": 2, "y": 50})
    assert where(page) == "Row 6, =cmd() = 2024-02-27"
    np.testing.assert_allclose(numbers(page, "filtered")[::5], hostile.filter.mean[5], atol=0.01)


def test_without_a_script_every_series_is_drawn(hostile, visit):
    page = visit(hostile.html, java_script_enabled=False)
    assert page.locator(".track path.mean:visible").count() == 12
    assert not page.locator("#row").is_visible()


def test_both_peaks_are_drawn_and_the_ekf_is_blamed(squared, visit):
    page = visit(squared.html)
    page.locator("#row").fill("1")
    x, density = curve(page, "filtered")
    fine, variance = np.linspace(-4, 4, 4001), 4 * np.exp(-0.2) + 0.45 * (1 - np.exp(-0.2))
    truth = stats.norm.pdf(fine, 0, variance**0.5) * stats.norm.pdf(4, fine**2, 0.3)
    truth /= np.trapezoid(truth, fine)
    assert np.trapezoid(abs(np.interp(fine, x, density, 0, 0) - truth), fine) < 0.05
    assert "several peaks on 7 rows" in page.inner_text("#states")
    assert squared.check.hellinger_error > 0.7
    assert squared.check.optimal_loglik == squared.filter.loglik
    assert re.search(
        "extended Kalman filter, which these results do not use, (falls short|misses)", page.inner_text("#error")
    )
    assert "nothing to fit" in page.inner_text("#fit")
    assert "skipped" in page.inner_text("#forgetting")


def test_moments_that_do_not_exist_are_called_undefined(squared, visit):
    none = np.full_like(squared.filter.sd, np.nan)
    page = visit(replace(squared, filter=replace(squared.filter, mean=none, sd=none)).html)
    where(page)
    mean, sd, low, _, high = page.locator(".density td").all_inner_texts()
    assert (mean, sd) == ("undefined", "undefined") and -float(low) == pytest.approx(float(high), abs=0.02)
    assert "too heavy for a mean" in page.inner_text("#states")


def test_series_can_be_chosen(hostile):
    found = zk.report(hostile.given, hostile.filter.table, skip=PARTS, series=["=cmd()"], rows=(1, 18))
    assert found.rows.tolist() == [15, 16, 17]
    with pytest.raises(zk.InputError, match="no series 'cmd'"):
        zk.report(hostile.given, hostile.filter.table, series="cmd")


@pytest.mark.slow
def test_particles_and_counts(visit):
    count = {"y": lambda x, t, p: zk.laws.Binomial(x[0], 0.5)}
    model = zk.Model("n", next=lambda x, t, p: zk.laws.Poisson(4.0), prior=zk.laws.Poisson(4.0), observations=count)
    found = zk.report(model, {"t": [0, 1, 2], "y": [1, 3, 2]}, method="particle", particles=20_000)
    page = visit(found.html)
    assert where(page) == "Row 2, t = 1"
    # The unseen half is Poisson(2), whatever was seen.
    np.testing.assert_allclose(numbers(page, "filtered"), [5, 2**0.5, 3, 5, 8], atol=0.05)
    assert "cannot be followed through the particle filter" in page.inner_text("#forgetting")


def test_a_page_of_an_approximate_filter_says_how_wrong_it_is(squared):
    found = zk.report(squared.given, squared.filter.table, method="ekf", skip=["smooth", "diagnose", "stability"])
    assert found.check.result is found.filter
    assert found.findings["error"].status == "problem"
    assert found.findings["error"].text.startswith("These results come from the extended Kalman filter")


def test_a_long_table_gives_a_small_page_with_its_outlier(nile, visit):
    rng, count = np.random.default_rng(1), 100_000
    y = 1100 + np.cumsum(rng.normal(0, 38.329, count)) + rng.normal(0, 122.878, count)
    y[54_320] += 2000
    found = zk.report(nile.given, {"year": np.arange(count), "flow": y}, skip=["smooth", "fit", "stability"])
    assert len(found.html) < 400_000
    assert "at row 54321 is an outlier" in found.findings["residuals"].text
    page = visit(replace(found, rows=np.arange(54_000, 54_641)).html)
    assert where(page) == "Row 54321, year = 54320"
    assert "641 of the 100,000 rows" in page.inner_text("#states")


def test_notebook_displays(nile, hostile, visit):
    results = hostile.filter, hostile.diagnose, hostile.given, nile.smooth, nile.fit, nile.stability, nile.given
    page = visit("<meta charset=utf-8>" + "".join(result._repr_html_() for result in (*results, nile)))
    assert page.locator("script, img").count() == 0
    summaries = [re.sub("[\u2068\u2069]", "", text) for text in page.locator("pre").all_inner_texts()]
    assert summaries == [repr(r) for r in results if not isinstance(r, zk.Model)]
    assert page.locator(".mathjax_ignore path.mean").count() == 3
    assert where(page.frame_locator("iframe")) == "Row 51, year = 1921"


def test_names_stay_text_in_plots_and_tables(hostile, tmp_path):
    for result in (hostile.filter, hostile.diagnose):
        result.plot().draw_without_rendering()  # as mathematics, one of the names is a syntax error
        result.save(tmp_path / "table.csv")
        assert not re.search('(^|,)"?=', (tmp_path / "table.csv").read_text(encoding="utf-8"), re.MULTILINE)


def test_findings_of_the_nile(nile, flow):
    found, (mean, sd) = nile.findings, local_level(flow)["filtered"][-1]
    assert f"level is {mean:.0f} ± {sd:.0f}" in found["states"].text
    assert [finding.status for finding in found.values()] == ["result", "good", "good", "good", "good"]
    # In the steady state, a change in the mean shrinks at each row by one less the gain.
    assert f"halves about every {np.log(0.5) / np.log(1 - sd**2 / 122.878**2):.2g} " in found["forgetting"].text


def test_the_page_says_which_values_it_uses(nile):
    wrong = nile.given.with_parameters(scatter=40.0)
    given, fitted = (zk.report(wrong, NILE[1], fitted=fitted) for fitted in (False, True))
    assert (given.findings["fit"].status, given.findings["residuals"].status) == ("caution", "problem")
    assert "scatter moves most, from 40 to 122.9" in given.findings["fit"].text
    assert "times as widely as predicted" in given.findings["residuals"].text
    assert given.filter.loglik < -700 and "at the given parameter values" in given.html
    assert fitted.filter.loglik == pytest.approx(nile.filter.loglik, abs=0.01)
    assert fitted.findings["residuals"].status == "good" and "values fitted to these data" in fitted.html


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda z: z + 0.8, "lies above its predictions"),
        (lambda z: 0.5 * z, "scatters 0.4"),
        (lambda z: np.repeat(z[::4], 4), "correlated from row to row"),
    ],
)
def test_a_fault_in_the_residuals_is_named(nile, change, words):
    z = change(stats.norm.ppf(np.random.default_rng(2).permutation(np.arange(0.005, 1, 0.01))))
    assert (
        words
        in findings(replace(nile, diagnose=replace(nile.diagnose, pit=stats.norm.cdf(z)[:, None])))["residuals"].text
    )


def test_the_command(nile, tmp_path, capsys):
    out = tmp_path / "report.html"
    assert run(["report", *NILE, "--out", str(out), "--skip", ",".join(PARTS), "--rows", "11:30", "--json"]) == 0
    printed, page = json.loads(capsys.readouterr().out), unescape(out.read_text(encoding="utf-8"))
    assert printed["filter"]["loglik"] == pytest.approx(-639.190983739)
    assert sorted(printed["omitted"]) == sorted(PARTS) and not any(map(printed.get, PARTS))
    assert "20 of the 100 rows" in page and str(EXAMPLES) not in page
    json.dumps(nile.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--out", "report.csv"], "must end in one of: .html"),
        (["--skip", "fits"], "choose from smooth, fit"),
        (["--skip", "fit", "--fitted"], "cannot skip the fit"),
        (["--rows", "5"], "FIRST:LAST"),
        (["--rows", "200:300"], "none of its 100 rows"),
        (["--series", "a"], "has no series"),
        (["--compare", "grid"], "choose from projection"),
    ],
)
def test_bad_options_write_nothing(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run(["report", *NILE, "--out", "report.html", *arguments]) == 2
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def drawn(law):
    found = outline(law, np.asarray(law.quantile(LEVELS)))
    x = found["start"] + found["step"] * np.cumsum(found["moves"])
    return x, found["peak"] * (np.array(found["heights"]) / TOP) ** 2


@pytest.mark.parametrize(
    "law",
    [Normal(1e9, 1e-2), Normal(0, 1e-20), Cauchy(0, 1), Mixture(0.3, Normal(-9, 0.3), 0.7, Normal(9, 1))],
    ids=repr,
)
def test_an_outline_is_near_its_density(law):
    with jax.enable_x64(True):
        x, density = drawn(law)
        fine = np.union1d(np.linspace(x[0], x[-1], 20_000), x)
        assert np.trapezoid(abs(np.interp(fine, x, density) - law.pdf(fine)), fine) < 0.06


def test_outlines_of_counts_samples_and_points():
    k = np.arange(40.0)
    x, chances = drawn(Atoms(k, stats.poisson.pmf(k, 3)))
    np.testing.assert_allclose(chances, stats.poisson.pmf(x, 3), atol=0.003)
    x, density = drawn(Atoms(np.random.default_rng(0).normal(size=10_000), np.full(10_000, 1e-4)))
    np.testing.assert_allclose(density, stats.norm.pdf(x), atol=0.06)
    assert outline(Point(1.5), np.full(len(LEVELS), 1.5)) == {"start": 1.5}


def test_labels_are_short_and_say_where_they_are():
    rng = np.random.default_rng(0)
    for _ in range(500):
        width = 10 ** rng.uniform(-15, 15)
        low = width * rng.normal() * 10 ** rng.uniform(-1, 10)
        axis = Axis.of(low, low + width)
        factor, offset = re.fullmatch(r"(?: × (\S+))?(?: (\S+))?", axis.note).groups()
        assert 2 <= len(axis.ticks) <= 7 and max(map(len, axis.ticks.values())) <= 7
        for value, label in axis.ticks.items():
            assert abs(float(label.replace("−", "-")) * float(factor or 1) + float(offset or 0) - value) < 1e-3 * width
    for power in np.arange(1, 17, 0.1):
        axis = Axis.along(np.datetime64("1969-11-30T23:58:07") + np.array([0, 10**power], "timedelta64[us]"))
        assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 8
        for value, label in axis.ticks.items():
            assert axis.low <= value <= axis.high
            assert label.replace(" ", "T") in str(np.datetime64(int(value), "us"))
            assert axis.note or numeric(np.array([label], "datetime64")) == value
