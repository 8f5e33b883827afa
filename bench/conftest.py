import functools

import pytest
import torch

from bench import datasets, timing

TIMER_KEY = pytest.StashKey[timing.ManualTimer]()


def pytest_addoption(parser):
    parser.addoption("--data", help="directory with the published tmall/, beibei/ and taobao/")
    parser.addoption("--long", action="store_true", help="also run the long benchmarks")
    parser.addoption("--compile-only", action="store_true", help="fill the caches; time nothing")
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")


def get_timing_mode(item):
    """Return the test's `mode` parameter: "eager", "replayed" or None."""
    return item.callspec.params.get("mode") if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(config, items):
    compile_only = config.getoption("--compile-only")
    # An eager test shares its fixture with a replayed one, which compiles the same kernels.
    # On two xdist workers that fixture would run twice.
    if compile_only and config.getoption("--device") != "cpu":
        config.hook.pytest_deselected(items=[i for i in items if get_timing_mode(i) == "eager"])
        items[:] = [item for item in items if get_timing_mode(item) != "eager"]
    for item in items:
        options = {"group": item.nodeid.partition("[")[0]}
        if "compare" in item.fixturenames:
            item.stash[TIMER_KEY] = timing.ManualTimer()
            options["timer"] = item.stash[TIMER_KEY].get_time
        item.add_marker(pytest.mark.benchmark(**options))
        if compile_only:
            item.add_marker(pytest.mark.filterwarnings("ignore:Benchmark fixture was not used"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("needs --long")
    if item.get_closest_marker("gpu") and item.config.getoption("--device") == "cpu":
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def load_dataset(request, device):
    """A cached function from a name in `datasets.NAMES` to its `Dataset`."""
    return functools.cache(
        lambda name: datasets.Dataset(name, request.config.getoption("--data"), device)
    )


@pytest.fixture
def compare(request, benchmark, device):
    """The test's `Comparison`, which can be used once."""
    timer, compile_only = request.node.stash[TIMER_KEY], request.config.getoption("--compile-only")
    yield timing.Comparison(benchmark, timer, device, compile_only)
    if "comparison" in benchmark.extra_info:
        request.node.user_properties.append(("comparison", benchmark.extra_info["comparison"]))


@pytest.fixture
def record_note(record_property):
    """A function that prints a line of text below the summary table."""
    return functools.partial(record_property, "note")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["fastmb"] = timing.describe_environment(config)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    properties = [
        user_property
        for report in terminalreporter.getreports("")  # successful setups and teardowns
        if report.when == "teardown"
        for user_property in report.user_properties
    ]
    comparisons = [value for key, value in properties if key == "comparison"]
    notes = [value for key, value in properties if key == "note"]
    if comparisons or notes:
        terminalreporter.section("fastmb against its baselines")
        environment = timing.describe_environment(config)
        for line in (*environment, "", *timing.format_results(comparisons), *notes):
            terminalreporter.write_line(line)
