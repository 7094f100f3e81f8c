"""The report in a real browser, used as a researcher would. Needs chromium on the PATH."""

import dataclasses
import json
import shutil
import statistics
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from slicerl.monitor.report.page import report_on, write_report
from slicerl.rundir.history import History
from tests.monitor import played
from tests.monitor.extreme_runs import STORED, make_hostile, make_long
from tests.monitor.played import group, held_out, problem

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)
ERROR = "The slice was lost: " + "x" * 3000


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a page with no network, and holds that it raises no error and asks for nothing."""
    faults = []
    contexts = []

    def opened(path, **options):
        options = {"viewport": {"width": 1320, "height": 1000}, "offline": True} | options
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda entry: entry.type == "error" and faults.append(entry.text))
        page.on("request", lambda asked: asked.url.startswith("http") and faults.append(asked.url))
        page.goto(f"file://{path}")
        return page

    yield opened
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    """60 steps of 16 groups of 32, resumed after 40 with another learning rate."""
    folder = tmp_path_factory.mktemp("browser") / "run"
    steps = {step: played.rising(step) for step in range(60)}
    # The best group holds the worst reply, and a long episode.
    best = group(problem(500), [0.99] * 29 + [-0.25, 0.99, None])
    long = played.episode(problem(500), 0, 0.99, turns=400)
    steps[59][12] = dataclasses.replace(best, episodes=(long, *best.episodes[1:]))
    first = {0: held_out({n: [n % 2, 0.0] for n in range(20)})}
    last = {60: held_out({n: [float(n != 7)] * 2 for n in range(20)})}
    values = {"steps": 60, "learner.learning_rate": 1e-5}
    played.write(model, folder, {step: steps[step] for step in range(40)}, first, values)
    values["learner.learning_rate"] = 3e-6
    played.write(model, folder, {step: steps[step] for step in range(40, 60)}, last, values, ERROR)
    return folder


@pytest.fixture(scope="module")
def report(run):
    return write_report(str(run))


def chart(page, title):
    figure = page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))
    figure.scroll_into_view_if_needed()
    figure.locator("[data-drawn]").wait_for()
    return figure


def place_of(page, figure, step):
    """Where the chart puts its cursor for a step. The cursor is then moved away."""
    page.get_by_label("Read step").fill(str(step))
    x = figure.locator(".cursor").evaluate("line => line.offsetLeft")
    page.get_by_label("Read step").fill("0")
    return {"x": x, "y": 80}


@pytest.mark.parametrize("how", ["pointer", "tap", "keyboard"])
def test_step_37_can_be_read(visit, run, report, how):
    narrow = {"has_touch": True, "is_mobile": True, "viewport": {"width": 390, "height": 800}}
    page = visit(report, **(narrow if how == "tap" else {}))
    reward = chart(page, "Reward")
    plot = reward.locator(".plot")
    if how == "keyboard":
        for key in ["Home", *["PageUp"] * 4, *["ArrowLeft"] * 3]:
            plot.press(key)
    else:
        (plot.tap if how == "tap" else plot.hover)(position=place_of(page, reward, 37))
    exact = History.open(str(run)).steps()[37]["reward"]
    expect(reward.locator("figcaption")).to_have_text(f"step 37 training {exact:.6g}")
    expect(chart(page, "Entropy").locator("figcaption")).to_have_text("step 37 0.5")
    page.get_by_role("link", name="Transcripts of step 37").click()
    expect(page.locator(".summary")).to_contain_text("Step 37:")


def test_the_address_and_the_page_agree(visit, report):
    page = visit(report)

    def shows(step, address):
        expect(page.locator(".summary")).to_contain_text(f"Step {step}:")
        expect(page.locator("section h3").first).to_contain_text(f"problem p{step * 16 % 100}:")
        expect(page.locator("#step")).to_have_value(str(step))
        assert page.url.partition("#")[2] == address

    shows(59, "")
    for step in (10, 20):
        page.locator("#step").select_option(str(step))
        shows(step, f"step={step}")
    page.go_back()
    shows(10, "step=10")
    page.goto("about:blank")
    page.go_back()
    shows(10, "step=10")
    page.go_back()
    shows(59, "")
    page.goto(f"file://{report}#step=77&order=nonsense")
    expect(page.locator(".summary")).to_contain_text("does not hold step 77")


def test_figures_cover_every_group_and_reply(visit, run, report):
    page = visit(f"{report}#step=37")
    rows = list(History.open(str(run)).rollouts(37))
    mean = round(statistics.fmean(row["reward"] for row in rows), 3)
    expect(page.locator(".summary")).to_contain_text(
        f"16 groups and 512 replies, mean reward {mean}"
    )
    expect(page.locator("#step option")).to_have_count(62)
    last = page.locator("section").nth(15)
    mean = round(statistics.fmean(row["reward"] for row in rows[-32:]), 3)
    expect(last.locator("h3")).to_have_text(f"Group 15, problem p7: mean reward {mean}")
    expect(last).to_contain_text("row: sums.jsonl, line 8")
    expect(last.locator(".prompt")).to_contain_text("gold answer49")
    last.get_by_role("button", name="24 replies left").click()
    expect(last.locator(".reply")).to_have_count(32)
    expect(last.locator(".reply").last).to_contain_text(
        f"advantage {rows[-1]['advantage']:.2f}"[:-1]
    )


def test_calls_are_shown_and_what_is_cut_is_marked(visit, report):
    first = visit(f"{report}#find=p500").locator(".reply").first
    expect(first).to_contain_text('[calls] multiply({"a": 0, "b": 7})')
    expect(first).to_contain_text('multiply({"a": 399, "b": 7})')
    shown = first.locator(".role").count()
    expect(first).to_contain_text(f"{801 - shown} messages left out")


def test_lowest_first_finds_the_worst_reply(visit, report):
    page = visit(report)
    page.get_by_label("Order").select_option("lowest")
    expect(page.locator(".reply b").first).to_have_text("Reply 29: reward -0.25")
    page.get_by_label("Show").select_option("ungraded")
    expect(page.locator(".reply b")).to_have_text(["Reply 31: no grade"])


def test_the_held_out_problem_that_got_worse_leads_to_its_earlier_replies(visit, report):
    page = visit(f"{report}#step=3")
    page.get_by_label("Show").select_option("worse")
    expect(page.locator("section h3")).to_have_text(["Group 7, problem p7: mean reward 0"])
    expect(page.locator(".summary")).to_contain_text("1 problem got worse and 19 got better")
    page.get_by_role("link", name="0.5 at step 0").click()
    expect(page.locator("section h3")).to_have_text(["Group 7, problem p7: mean reward 0.5"])


def test_a_restart_its_changes_the_evaluation_and_the_verdict(visit, report):
    page = visit(report, viewport={"width": 1320, "height": 3000})
    expect(page.locator("#events tr")).to_contain_text(["Step 40"])
    expect(page.locator("#events li")).to_have_text(
        ["learner.learning_rate was 1e-05, and is now 3e-06"]
    )
    expect(chart(page, "Evaluation").locator("figcaption")).to_contain_text("held out 0.95 ± 0.05")
    expect(page.locator("#verdict")).to_contain_text("The bottleneck is rollouts")
    count = page.locator("#curves > .charts figure").count()
    expect(page.locator("[data-drawn]")).to_have_count(count)
    marked = """Bokeh.documents.flatMap((doc) => doc.roots()).map(
        (plot) => [...plot.renderers.find((one) => one.name === "marks").data_source.data.x])"""
    assert page.evaluate(marked) == [[40]] * count


@pytest.mark.parametrize("width", [360, 1320])
def test_nothing_overflows(visit, report, width):
    page = visit(report, viewport={"width": width, "height": 800})
    expect(page.locator("#events")).to_contain_text(ERROR)
    page.get_by_text("All settings").click()
    page.locator("section").first.wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_dragging_zooms_every_chart(visit, report):
    page = visit(report)
    reward = chart(page, "Reward")
    ends = [place_of(page, reward, step) for step in (20, 30)]
    ends[0]["x"] += 2
    ends[1]["x"] -= 2
    plot = reward.locator(".plot")
    plot.drag_to(plot, source_position=ends[0], target_position=ends[1])
    expect(chart(page, "Entropy").locator(".plot")).to_have_attribute("data-drawn", "20 to 30")
    page.get_by_role("button", name="Zoom out").click()
    expect(chart(page, "Reward").locator(".plot")).to_have_attribute("data-drawn", "0 to 60")
    expect(plot.locator(".canvas > *")).to_have_count(1)


def test_runs_are_compared_on_shared_axes(visit, model, tmp_path):
    folders = []
    for name, speed in (("slow", 0.5), ("fast", 2.0)):
        steps = {step: played.rising(step, 2, 4, speed) for step in range(int(10 * speed))}
        values = {"learner.learning_rate": speed}
        folders.append(str(played.write(model, tmp_path / name / "run", steps, settings=values)))
    page = visit(report_on(folders, str(tmp_path / "both.html")))
    expect(page.locator("#differences tr")).to_have_text(
        ["slow/run fast/run", "learner.learning_rate 0.5 2.0"], use_inner_text=True
    )
    page.get_by_label("Read step").fill("3")
    slow, fast = (History.open(folder).steps()[3]["reward"] for folder in folders)
    caption = chart(page, "Reward: training").locator("figcaption")
    expect(caption).to_have_text(f"step 3 slow/run {slow:.6g} fast/run {fast:.6g}")
    page.locator("[name=run]").select_option("1")
    expect(page.locator(".summary")).to_contain_text("Step 19:")


@pytest.mark.parametrize("name", ["run", "lora-run"])
def test_a_run_of_the_release_shows_whole(visit, name, tmp_path):
    page = visit(report_on([str(STORED.with_name(name))], str(tmp_path / "page.html")))
    chart(page, "Reward")
    expect(page.locator(".reply")).to_have_count(32)
    expect(page.locator("#events")).to_contain_text("steps was 2, and is now 3")
    assert not {"undefined", "NaN", "null"} & set(page.locator("body").inner_text().split())


def test_text_stays_text(visit, tmp_path):
    page = visit(write_report(str(make_hostile(tmp_path))))
    expect(page.locator(".reply .text").first).to_contain_text("</script><script>")
    expect(chart(page, "Parts of the reward")).to_contain_text("</script><script>")
    assert page.title() == "run: slicerl"
    assert page.locator("img").count() == 0


def test_ten_thousand_steps_open_in_two_seconds_and_each_can_be_read(visit, tmp_path):
    run = make_long(tmp_path)
    path = write_report(str(run))
    seconds = []
    for _ in range(3):
        page = visit("/dev/null")
        began = time.monotonic()
        page.goto(f"file://{path}")
        page.wait_for_function("""() => document.querySelector("section") &&
            [...document.querySelectorAll("#curves > .charts .plot")].every(
                (plot) => plot.dataset.drawn || plot.getBoundingClientRect().top > innerHeight)""")
        seconds.append(time.monotonic() - began)
    print(f"Opened in {seconds} s")
    (file,) = run.glob("incarnations/*/steps/00007337.json")
    page.get_by_label("Read step").fill("7337")
    exact = json.loads(file.read_text())["reward"]
    expect(chart(page, "Reward")).to_contain_text(f"step 7337 training {exact:.6g}")
    assert min(seconds) < 2
