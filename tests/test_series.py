"""Many series: side by side, on other workers, and with some of them bad. The truth is each series alone."""

import json
import multiprocessing
import pickle
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import zakai as zk
from zakai.cli.process import run
from zakai.core import batching
from zakai.core import workers as pool
from zakai.core.gradient import score
from zakai.core.plan import Plan
from zakai.core.run import Run
from zakai.inference.panel import partition
from zakai.io.tables import read_table
from zakai.solvers.grid.spectral.pilot import extremes_first

pytestmark = pytest.mark.usefixtures("unoptimised")

FILE = """
[data]
series = "id"
[parameters]
a = {{ value = 1.0, min = 0 }}
[states.x]
drift = "-a * x"
diffusion = 1
prior = "Normal(0, 1)"
[observations]
y = "{}"
"""


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    (path := tmp_path_factory.mktemp("series") / "line.toml").write_text(FILE.format("Normal(x, 0.5)"))
    return zk.load_model(path)


def panel(count, seed=0, regular=True):
    """Series of 1 to 12 rows, with some readings missing."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(count), rng.integers(1, 13, count))
    y = np.where(rng.uniform(size=len(ids)) < 0.1, np.nan, 0.8 * rng.normal(size=len(ids)))
    gaps = np.full(len(ids), 0.5) if regular else rng.uniform(0.2, 0.8, len(ids))
    return pd.DataFrame({"t": np.cumsum(gaps), "id": ids, "y": y})


def truth(data, a=1.0):
    """The log-likelihood, and the smoothed means and sds, from the joint Gaussian law of each series."""
    loglik, mean, sd = 0, [], []
    for _, own in data.groupby("id", sort=False):
        t, y = own.t.to_numpy(float) - float(own.t.iloc[0]), own.y.to_numpy(float)
        K = np.exp(-a * abs(t - t[:, None])) / (2 * a) + (1 - 1 / (2 * a)) * np.exp(-a * (t + t[:, None]))
        seen = ~np.isnan(y)
        S = K[seen][:, seen] + 0.25 * np.eye(seen.sum())
        loglik += stats.multivariate_normal(cov=S).logpdf(y[seen]) if seen.any() else 0
        gain = np.linalg.solve(S, K[seen]).T
        mean.append(gain @ y[seen])
        sd.append(np.sqrt(np.diag(K - gain @ K[seen])))
    return loglik, np.concatenate(mean), np.concatenate(sd)


DATA = panel(40)


def same(found, expected, tol=1e-11):
    for name in ("loglik", "row_loglik", "mean", "sd"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=0, atol=tol, err_msg=name)


# Lanes


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.integers(2, 7))
def test_packing_keeps_each_series_whole_in_one_lane(sizes, count):
    ids = np.repeat(np.arange(len(sizes)), sizes)
    data = {"t": np.arange(len(ids)), "id": ids, "y": np.arange(len(ids))}
    rows = read_table(data, zk.Layout(series="id"), ["y"]).rows
    packed, places = batching.pack(rows, count)
    np.testing.assert_array_equal(packed.y.reshape(-1, 1)[places], rows.y)
    np.testing.assert_array_equal(packed.starts_series[places // count], rows.starts_series)
    assert (np.diff(places)[~rows.starts_series[1:]] == count).all()
    assert packed.is_row.sum() == np.isfinite(packed.y).sum() == len(ids)
    assert len(packed.t) <= len(ids) / count + max(sizes)


def test_one_long_series_among_short_ones_takes_no_lanes():
    first = np.arange(10_000) % 10 == 0
    assert batching.best_count(first, [slice(None)], 64) == 32
    first[1:5000] = False
    assert batching.best_count(first, [slice(None)], 64) == 1


@pytest.fixture
def accelerator(monkeypatch):
    """Sweep as a GPU would, in blocks and chunks so short that waves cross their ends."""
    monkeypatch.setattr(batching, "backend", lambda: batching.Backend((8,), 1000, 1, 1))
    monkeypatch.setattr(Run, "_longest_chunk", lambda run, width: run.longest if width == 1 else 16)
    monkeypatch.setattr("zakai.core.run.BLOCK", 150)
    packed, pack = [], batching.pack
    monkeypatch.setattr(batching, "pack", lambda *args: packed.append(args) or pack(*args))
    yield
    assert packed


@pytest.mark.parametrize(
    ("method", "regular"),
    [("grid", True), *(pytest.param(method, False, marks=pytest.mark.slow) for method in ("kalman", "grid"))],
)
def test_lanes_smooth_and_differentiate(line, accelerator, method, regular):
    data = panel(40, regular=regular)
    (loglik, mean, sd), found = truth(data), zk.smooth(line, data, method=method, tol=1e-5)
    assert found.loglik == pytest.approx(loglik, abs=1e-5)
    np.testing.assert_allclose([found.mean[:, 0], found.sd[:, 0]], [mean, sd], atol=1e-5)
    np.testing.assert_allclose(found.quantiles(stats.norm.cdf(1))[:, 0], mean + sd, atol=1e-3)
    assert found.law(100).mean == pytest.approx(mean[100], abs=1e-4)

    plan = Plan((found.laws.run,))
    with jax.enable_x64(True):
        slope = score(plan, line.values)["a"]
    assert slope == pytest.approx((truth(data, 1.0001)[0] - truth(data, 0.9999)[0]) / 2e-4, abs=1e-4)


@pytest.mark.slow
def test_lanes_serve_a_traced_likelihood(line, accelerator):
    assert zk.likelihood(line, DATA)({"a": 1.3}) == pytest.approx(truth(DATA, 1.3)[0], abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"method": "ukf"}, {"tol": 0.01}])
def test_lanes_match_one_lane_on_a_pendulum(options, request):
    model = zk.Model(
        ["x", "v"],
        drift=lambda x, t, p: [x[1], -jax.numpy.sin(x[0]) - x[1]],
        diffusion=[0.3, 1.0],
        prior=[zk.laws.Normal(0, 1), zk.laws.Normal(0, 1)],
        observations={"y": lambda x, t, p: zk.laws.Normal(x[0], 0.5)},
        data=zk.Layout(series="id"),
    )
    alone = zk.smooth(model, DATA[:80], **options)
    request.getfixturevalue("accelerator")
    same(zk.smooth(model, DATA[:80], **options), alone, 1e-3 if "tol" in options else 1e-6)


@pytest.mark.parametrize("dynamics", ["drift", pytest.param("next", marks=pytest.mark.slow)])
def test_like_series_share_their_covariances(dynamics, monkeypatch):
    moves = {
        "drift": {"drift": lambda x, t, p: [x[1], -p.a * x[0] - x[1]], "diffusion": [0.0, 1.0]},
        "next": {"next": lambda x, t, p: [zk.laws.Normal(x[1], 0.3), zk.laws.Normal(p.a * x[0] / 2, 1)]},
    }
    model = zk.Model(
        ["x", "v"],
        parameters={"a": 1.0},
        prior=[zk.laws.Normal(0, 1), zk.laws.Normal(0, 2)],
        observations={"y": lambda x, t, p: zk.laws.Normal(x[0], 0.5)},
        data=zk.Layout(series="id"),
        **moves[dynamics],
    )
    monkeypatch.setattr("zakai.solvers.kalman.solver.SHARED_STEPS", 8)
    data = DATA.assign(y=DATA.y.fillna(0.3).mask(DATA.index % 40 == 7), t=DATA.t + 0.5 * (DATA.index > 100))
    found = zk.filter(model, data)
    kernel = (run := found.laws.run).kernel
    assert kernel.usual_gaps is not None
    with jax.enable_x64(True):
        plain = replace(run, kernel=replace(kernel, usual_gaps=None))
        np.testing.assert_allclose(found.sd, plain.infos(model.values).sd, rtol=1e-12)
        up, down = (plain.infos({"a": np.float64(a)}).loglik.sum() for a in (1.0001, 0.9999))
        assert score(Plan((run,)), model.values)["a"] == pytest.approx((up - down) / 2e-4, rel=1e-6)


def test_a_pilot_has_the_extreme_series():
    data = panel(400)
    rows = read_table(data, zk.Layout(series="id"), ["y"]).rows
    order = extremes_first(rows, 256)
    np.testing.assert_array_equal(np.sort(order), np.arange(len(data)))
    assert (np.diff(order)[~rows.starts_series[order][1:]] == 1).all()
    assert {data.y.idxmax(), data.y.idxmin(), data.y[rows.starts_series].idxmax()} <= set(order[:256])


# Executors


class Post(Executor):
    """Works at once, on pickles as another process would, and keeps count."""

    def __init__(self):
        self.sizes = []

    def submit(self, task, *args):
        self.sizes.append(len(sent := pickle.dumps((task, args))))
        task, args = pickle.loads(sent)
        (future := Future()).set_result(task(*args))
        return future


@pytest.mark.parametrize(
    "options",
    [
        {"method": "particle", "particles": 512},
        pytest.param({"method": "enkf", "particles": 50}, marks=pytest.mark.slow),
        pytest.param({"method": "grid"}, marks=pytest.mark.slow),
    ],
)
def test_threads_give_the_local_result_with_the_same_draws(line, options):
    local = zk.filter(line, DATA, **options)
    with ThreadPoolExecutor(3) as threads:
        found = zk.filter(line, DATA, executor=threads, **options)
    same(found, local)
    assert (found.loglik_error or 0) == pytest.approx(local.loglik_error or 0, rel=1e-3)
    np.testing.assert_allclose(found.quantiles(0.3), local.quantiles(0.3))


def test_a_fit_sends_its_rows_once_and_compiles_once(line, monkeypatch):
    loaded, loads = [], pickle.loads
    monkeypatch.setattr(pickle, "loads", lambda sent: loaded.append(found := loads(sent)) or found)
    monkeypatch.setattr(pool, "_kept", type(pool._kept)())
    data, post = panel(400), Post()
    found = zk.fit(line, data, executor=post)
    assert found.loglik == pytest.approx(truth(data, found.parameters["a"].value)[0], abs=1e-8)
    assert found.parameters["a"].value == pytest.approx(zk.fit(line, data).parameters["a"].value, rel=1e-9)
    assert len(post.sizes) > 10 * pool.FEWEST and max(post.sizes[pool.FEWEST :]) < 1000
    assert sum(isinstance(part, zk.core.kernel.Kernel) for part in loaded) == 1


def test_a_worker_that_has_forgotten_is_sent_everything_again(line, monkeypatch):
    monkeypatch.setattr(pool, "KEPT", 0)
    run = zk.filter(line, DATA).laws.run
    with pool.sharing(post := Post(), len(DATA)):
        first, second = (pool.float64(run.infos)(line.values).loglik for _ in range(2))
    assert 2 * pool.FEWEST < len(post.sizes) <= 3 * pool.FEWEST
    assert first.sum() == second.sum() == pytest.approx(truth(DATA)[0])


def test_what_cannot_work_is_refused(line, monkeypatch):
    lock = threading.Lock()
    locked = zk.Model(
        "x",
        drift=lambda x, t, p: -x * (not lock.locked()),
        prior=zk.laws.Normal(0, 1),
        observations={"y": lambda x, t, p: zk.laws.Normal(x[0], 1)},
        data=zk.Layout(series="id"),
    )
    with pytest.raises(zk.ModelError, match="cannot be sent to other processes.*lock"):
        zk.filter(locked, DATA, executor=Post())
    with pytest.raises(zk.InputError, match="executor is 4"):
        zk.filter(line, DATA, executor=4)
    with pytest.raises(zk.InputError, match="Bayesian"):
        zk.fit(line, DATA, bayes=True, executor=Post())
    (closed := ThreadPoolExecutor()).shutdown()
    with pytest.raises(zk.ExecutorError, match="after shutdown"):
        zk.filter(line, DATA, executor=closed)


FORKING = """
import multiprocessing, sys, zakai as zk
from concurrent.futures import ProcessPoolExecutor
data = {"t": [0, 1] * 3000, "id": [k // 2 for k in range(6000)], "y": [1.0] * 6000}
model, fork = zk.load_model(sys.argv[1]), multiprocessing.get_context("fork")
result, likelihood, stream = zk.filter(model, data), zk.likelihood(model, data), zk.Stream(model)
calls = [lambda: zk.filter(model, data), lambda: result.law(0), likelihood, lambda: stream.update(t=0, id=1, y=1)]
def call(k):
    calls[k]()
with fork.Pool(1) as pool, ProcessPoolExecutor(1, fork) as executor:
    jobs = [pool.apply_async(call, [k]).get for k in range(4)]
    for job in [*jobs, lambda _: zk.filter(model, data, executor=executor)]:
        try:
            job(60)
        except zk.ExecutorError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there is no fork")
def test_a_forked_worker_raises_and_does_not_hang(line):
    done = subprocess.run([sys.executable, "-c", FORKING, line.source], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count('get_context("spawn")') == 5, done.stderr


@pytest.mark.slow
def test_a_model_of_python_functions_travels_to_other_processes():
    noise = 0.5
    model = zk.Model(
        "x",
        drift=lambda x, t, p: -x,
        diffusion=1.0,
        prior=zk.laws.Normal(0, 1),
        observations={"y": lambda x, t, p: zk.laws.Normal(x[0], noise)},
        data=zk.Layout(series="id"),
    )
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        found = zk.smooth(model, DATA, executor=processes)
    np.testing.assert_allclose(found.mean[:, 0], truth(DATA)[1], atol=1e-10)


# Dask


@pytest.fixture
def dask(tmp_path):
    """A function that starts `dask scheduler` or `dask worker` on loopback."""
    started, program = [], shutil.which("dask", path=Path(sys.executable).parent)

    def start(role, *flags):
        common = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        where = "--scheduler-file", tmp_path / "scheduler.json"
        started.append(subprocess.Popen([program, role, *common, *where, *flags], stderr=subprocess.DEVNULL))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def command(capsys, *arguments):
    status = run(list(map(str, arguments)))
    return status, *capsys.readouterr()


@pytest.mark.slow
def test_a_dask_cluster_gives_the_local_result_and_outlives_a_worker(line, dask, tmp_path, capsys, monkeypatch):
    from distributed import Client

    monkeypatch.setattr(zk, "load_model", lambda _: line)
    DATA.to_csv(data := tmp_path / "data.csv", index=False)
    dask("scheduler", "--port", "0")
    with Client(scheduler_file=str(tmp_path / "scheduler.json"), timeout=60) as client:
        remote = line.source, data, "--json", "--scheduler", client.scheduler.address
        with monkeypatch.context() as brief:
            brief.setattr(pool, "GRACE", 2.0)
            status, _, message = command(capsys, "filter", *remote)
            assert status == 2 and "no workers" in message
            with pytest.raises(zk.ExecutorError, match="no workers"):
                zk.filter(line, DATA, executor=client.get_executor())

        workers = [dask("worker", "--no-nanny", "--nthreads", "1", "--local-directory", tmp_path) for _ in range(2)]
        client.wait_for_workers(2, timeout=120)

        def kill_a_busy_worker():
            while not all(client.processing().values()):
                time.sleep(0.01)
            workers[0].kill()

        threading.Thread(target=kill_a_busy_worker, daemon=True).start()
        same(zk.smooth(line, DATA, executor=client.get_executor()), local := zk.smooth(line, DATA))
        assert len(client.nthreads()) == 1

        assert command(capsys, "smooth", *remote, "--out", tmp_path / "out.csv")[0] == 0
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), local.to_frame(), check_dtype=False)
        fitted = json.loads(command(capsys, "fit", *remote)[1])
        assert fitted["loglik"] == pytest.approx(truth(DATA, fitted["parameters"]["a"]["value"])[0], abs=1e-8)


@pytest.mark.parametrize("end", ["nobody", "terminate", "kill", "client"])
def test_a_cluster_that_cannot_work_is_not_waited_for(end, line, dask, tmp_path, monkeypatch):
    """The client is not the current one. A scheduler ends while its tasks wait."""
    from distributed import Client

    monkeypatch.setattr(pool, "GRACE", 2.0 if end == "nobody" else 10.0)
    scheduler = dask("scheduler", "--port", "0")
    with Client(scheduler_file=str(tmp_path / "scheduler.json"), timeout=10, set_as_default=False) as client:
        executor = client.get_executor()
        if end == "client":
            client.close()
        elif end != "nobody":
            threading.Timer(1.5, getattr(scheduler, end)).start()
        for _ in range(1 + (end != "nobody")):
            with pytest.raises(zk.ExecutorError, match="no workers" if end == "nobody" else "has closed"):
                zk.filter(line, DATA, executor=executor)


def test_the_manual_binds_every_server_of_dasks_to_loopback():
    manual = (Path(__file__).parent.parent / "docs/scaling.md").read_text().splitlines()
    commands = [line for line in manual if line.startswith("$ dask")]
    assert len(commands) == 2 and all("--host 127.0.0.1 --dashboard-address 127.0.0.1:" in line for line in commands)


def test_a_scheduler_that_is_not_there_is_named(line, capsys, monkeypatch):
    monkeypatch.setattr(pool, "GRACE", 1.0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        arguments = "filter", line.source, "data.csv", "--scheduler", f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        status, _, message = command(capsys, *arguments)
    assert status == 2 and f"No Dask scheduler answers at '{arguments[-1]}'" in message
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "[dask]" in command(capsys, *arguments)[2]


# Bad series


def spoilt(data, **cells):
    """With the second row of some series changed, as in y={3: "abc"}."""
    data = data.astype(dict.fromkeys(cells, object))
    for column, changes in cells.items():
        for label, cell in changes.items():
            data.loc[data.index[data.id == label][1], column] = cell
    return data


def test_bad_series_are_named_and_lose_none_of_the_others(line):
    with pytest.raises(zk.DataError, match="3 series failed") as caught:
        zk.smooth(line, spoilt(DATA, y={1: "abc", 9: 1e200}, t={4: -1}))
    error, others = caught.value, DATA[~DATA.id.isin([1, 4, 9])]
    assert set(error.series) == {1, 4, 9} and error.result.failed == error.series
    assert "'abc'" in error.series[1] and "out of order" in error.series[4]
    assert f"row {DATA.index[DATA.id == 9][1] + 1}:" in error.series[9]
    assert np.isnan(error.result.loglik) and error.result.row_loglik.sum() == pytest.approx(truth(others)[0])
    np.testing.assert_allclose(error.result.mean[:, 0], truth(others)[1], atol=1e-10)


@pytest.mark.parametrize("call", [zk.fit, zk.likelihood])
@pytest.mark.parametrize(("cell", "kind"), [("abc", zk.DataError), (1e200, zk.AccuracyError)])
def test_no_total_is_given_without_a_series(line, call, cell, kind):
    with pytest.raises(kind, match="2 series failed.*: 1, 9") as caught:
        call(line, spoilt(DATA, y={1: cell, 9: cell}))
    assert caught.value.result is None


def test_the_command_writes_the_others_and_marks_the_bad(line, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(zk, "load_model", lambda _: line)
    spoilt(DATA, y={1: 1e200}).assign(id="s" + DATA.id.astype(str)).to_csv(data := tmp_path / "data.csv", index=False)
    for suffix in (".nc", ".parquet", ".csv"):
        status, out, message = command(capsys, "filter", line.source, data, "--json", "--out", tmp_path / f"o{suffix}")
        assert status == 3 and "Series 's1' failed" in message and message.count("\n") == 1
    assert json.loads(out)["loglik"] is None and list(json.loads(out)["failed"]) == ["s1"]
    table = pd.read_csv(tmp_path / "o.csv")
    assert table.id[table.error.notna()].tolist() == table.id[table.x_mean.isna()].tolist() == ["s1"]
    assert table.loglik.sum() == pytest.approx(truth(DATA[DATA.id != 1])[0])


@pytest.fixture
def plans(monkeypatch):
    """The rows of each plan that is made."""
    made, solve = [], partition.solve
    monkeypatch.setattr(partition, "solve", lambda *args: made.append(len(args[2].table)) or solve(*args))
    return made


def test_a_thousand_bad_series_among_ten_thousand_cost_few_runs(line, plans):
    data = panel(10_000)
    data.loc[data.id % 10 == 3, "y"] = 1e200
    with pytest.raises(zk.AccuracyError, match="1,000 series failed.* and 960 more") as caught:
        zk.filter(line, data)
    assert list(caught.value.series) == list(range(3, 10_000, 10))
    assert len(plans) == 3 and sum(plans) == 2 * len(data)


def test_a_fault_of_all_the_series_is_no_ones(line):
    with pytest.raises(zk.AccuracyError, match="row 1:") as caught:
        zk.filter(line, DATA.assign(y=1e200))
    assert not caught.value.series and caught.value.result is None


@pytest.fixture(scope="module")
def herds():
    """Chains of counts, each with a level of its own."""
    return zk.Model(
        "n",
        parameters={"seen": zk.Parameter(0.5, min=0, max=1)},
        prior=lambda x, t, p: zk.laws.Poisson(p.level),
        next=lambda x, t, p: zk.laws.Poisson(4.0),
        observations={"y": lambda x, t, p: zk.laws.Binomial(x[0], p.seen)},
        data=zk.Layout(series="id", inputs=["level"]),
    )


def test_values_that_a_law_cannot_have_are_found_at_once(herds, plans):
    data = pd.DataFrame({"t": 0, "id": range(6), "level": [4, 4, 4, 4, -4, 4], "y": [1, -1, 2, 2.5, 1, 3]})
    with pytest.raises(zk.InputError, match="3 series failed") as caught:
        zk.filter(herds, data)
    assert set(caught.value.series) == {1, 3, 4} and plans == [3]
    np.testing.assert_allclose(caught.value.result.row_loglik, stats.poisson(2).logpmf([1, 2, 3]), atol=1e-6)


def test_unlike_series_get_plans_of_their_own(herds, plans, monkeypatch):
    monkeypatch.setattr("zakai.solvers.grid.finite_state.refine.SIZES", (256,))
    monkeypatch.setattr("zakai.solvers.grid.finite_state.refine.BoxRefinement.budget", 256)
    data = pd.DataFrame({"t": 0, "id": range(4), "level": [4, 220, 4, 220], "y": [1, 110, 3, 100]})
    found = zk.smooth(herds, data, tol=1e-4)
    assert plans == [4, 2, 2] and found.loglik_error <= 1e-4
    np.testing.assert_allclose(found.row_loglik, stats.poisson(data.level / 2).logpmf(data.y), atol=1e-4)
    means = data.y + data.level / 2
    np.testing.assert_allclose([found.law(row).mean for row in range(4)], means, atol=1e-3)
    np.testing.assert_allclose(found.quantiles(0.5)[:, 0], data.y + stats.poisson(data.level / 2).median())
    np.testing.assert_allclose(found.paths(400).x[..., 0].mean(0), means, atol=2.5)
    expected = stats.poisson(data.level * 0.49).logpmf(data.y).sum()
    assert zk.likelihood(herds, data, tol=1e-4)({"seen": 0.49}) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_series_at_far_apart_scales_do_not_share_a_mesh():
    def model(size):
        return zk.Model(
            {"x": zk.State(min=0)},
            drift=lambda x, t, p: -x,
            diffusion=lambda x, t, p: size(p),
            prior=lambda x, t, p: zk.laws.Gamma(4, 4 / size(p)),
            observations={"y": lambda x, t, p: zk.laws.Normal(x[0], 0.5 * size(p))},
            data=zk.Layout(series="id", inputs=["size"]),
        )

    data = DATA[:60].assign(y=abs(DATA.y), size=np.array([1e-4, 1e4])[DATA.id[:60] % 2])
    unit = zk.filter(model(lambda p: 1.0), data, tol=1e-4)
    found = zk.filter(model(lambda p: p["size"]), data.assign(y=data.y * data["size"]), tol=1e-2)
    assert found.loglik == pytest.approx(unit.loglik - np.log(data["size"][data.y.notna()]).sum(), abs=1e-2)
    np.testing.assert_allclose(found.mean[:, 0] / data["size"], unit.mean[:, 0], atol=1e-2)


@pytest.mark.slow
def test_a_formula_that_is_undefined_in_some_series_is_their_fault(plans):
    model = zk.Model(
        "x",
        drift=lambda x, t, p: -x,
        diffusion=0.3,
        prior=zk.laws.Normal(0, 0.3),
        observations={"y": lambda x, t, p: zk.laws.Poisson(x[0] + p.base)},
        data=zk.Layout(series="id", inputs=["base"]),
    )
    data = DATA.assign(y=abs(3 * DATA.y).round(), base=np.where(DATA.id % 15 == 7, 0.1, 4))
    with pytest.raises(zk.ModelError, match="is negative.*3 series failed") as caught:
        zk.filter(model, data, tol=1e-3)
    assert list(caught.value.series) == [7, 22, 37]
    others = zk.filter(model, data[data.base > 1], tol=1e-3)
    assert caught.value.result.row_loglik.sum() == pytest.approx(others.loglik, abs=2e-3)
    plans.clear()
    with pytest.raises(zk.ModelError, match="is negative") as caught:
        zk.filter(model, data.assign(base=0.1), tol=1e-3)
    assert not caught.value.series and len(plans) <= 6
