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
from slicerl.types import ReplyCredit
from tests.monitor import played
from tests.monitor.extreme_runs import STORED, make_hostile, make_long
from tests.monitor.played import group, held_out, problem

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)
ERROR = "The slice was lost: " + "x" * 3000
PHONE = {"has_touch": True, "is_mobile": True, "viewport": {"width": 390, "height": 800}}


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


@pytest.fixture(scope="module")
def ranked(model, tmp_path_factory):
    return write_report(str(played.ranked(model, tmp_path_factory.mktemp("ranked") / "run")))


@pytest.fixture(scope="module")
def sweep(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return report_on(played.sweep(model, folder), str(folder / "sweep.html"))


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
    page = visit(report, **(PHONE if how == "tap" else {}))
    reward = chart(page, "Reward")
    plot = reward.locator(".plot")
    if how == "keyboard":
        for key in ["Home", *["PageUp"] * 4, *["ArrowLeft"] * 3]:
            plot.press(key)
    else:
        (plot.tap if how == "tap" else plot.click)(position=place_of(page, reward, 37))
    exact = History.open(str(run)).steps()[37]["reward"]
    expect(reward.locator("figcaption")).to_have_text(f"step 37 training {exact:.6g}")
    expect(chart(page, "Entropy").locator("figcaption")).to_have_text("step 37 0.5")
    page.get_by_role("link", name="Transcripts of step 37").click()
    expect(page.locator(".summary")).to_contain_text("Step 37:")


def test_a_chosen_step_stays_while_the_pointer_moves_on(visit, report):
    page = visit(report)
    reward = chart(page, "Reward")
    plot = reward.locator(".plot")
    chosen, other = (place_of(page, reward, step) for step in (47, 56))
    page.reload()
    chart(page, "Reward")
    plot.hover(position=other)
    expect(page.locator("#open-step")).to_have_text("Transcripts of step 56")
    plot.click(position=chosen)
    plot.hover(position=other)
    expect(reward.locator("figcaption")).to_contain_text("step 56")
    page.get_by_role("link", name="Transcripts of step 47").hover()
    expect(reward.locator("figcaption")).to_contain_text("step 47")
    expect(page.get_by_label("Read step")).to_have_value("47")


def test_a_finger_chooses_by_moving_sideways_and_not_by_scrolling(visit, report):
    page = visit(report, **PHONE)
    reward = chart(page, "Reward")
    start, end = (place_of(page, reward, step)["x"] for step in (17, 47))
    device = page.context.new_cdp_session(page)

    def swipe(right, up):
        box = reward.locator(".plot").bounding_box()
        for part in range(11):
            point = {"x": box["x"] + start + right * part / 10, "y": box["y"] + 90 - up * part / 10}
            kind = "touchMove" if part else "touchStart"
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        device.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    swipe(end - start, 0)
    expect(page.get_by_label("Read step")).to_have_value("47")
    top = page.evaluate("scrollY")
    swipe(3, 100)
    page.wait_for_function("top => scrollY > top + 50", arg=top)
    expect(page.get_by_label("Read step")).to_have_value("47")
    expect(reward.locator("figcaption")).to_contain_text("step 47")


def test_only_steps_that_exist_can_be_chosen(visit, report):
    page = visit(report)
    box = page.get_by_label("Read step")
    for typed, step, link in [
        ("9999", "60", "Evaluation 60"),
        ("-3", "0", "Transcripts of step 0"),
        ("2.4", "2", "Transcripts of step 2"),
        ("", "2", "Transcripts of step 2"),
    ]:
        box.fill(typed)
        box.blur()
        expect(box).to_have_value(step)
        expect(page.locator("#open-step")).to_have_text(link)


def test_the_keyboard_alone_does_everything_and_keeps_the_focus(visit, report):
    page = visit(report)
    reward = chart(page, "Reward")
    plot = reward.locator(".plot")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    def tab_to(target):
        for _ in range(40):
            press("Tab")
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail("The Tab key does not reach it.")

    tab_to(page.get_by_label("Read step"))
    press("3", "0", "Enter")
    expect(page.locator(".summary")).to_contain_text("Step 30:")
    expect(page.get_by_role("heading", name="Transcripts")).to_be_focused()
    press("Escape")
    expect(page.get_by_label("Read step")).to_be_focused()

    tab_to(plot)
    press("+")
    expect(plot).to_have_attribute("data-drawn", "15 to 45")
    press("Home")
    expect(plot).to_have_attribute("data-drawn", "0 to 30")
    press("Tab", "Enter", "Escape")
    expect(plot).to_have_attribute("data-drawn", "0 to 60")
    expect(reward.locator(".key")).to_be_focused()
    expect(reward.locator(".key")).to_have_attribute("aria-pressed", "false")
    press("Enter", "Shift+Tab", "+", "Shift+Tab", "Enter")
    expect(plot).to_have_attribute("data-drawn", "0 to 60")
    expect(page.get_by_role("button", name="Zoom out")).to_be_focused()

    press("Tab", "ArrowRight", "Enter")
    expect(page.locator(".summary")).to_contain_text("Step 1:")
    press("Tab", "ArrowDown")
    expect(page.locator(".summary")).to_contain_text("Step 2:")
    expect(page.locator("#step")).to_be_focused()
    tab_to(page.get_by_role("button", name="24 replies left").first)
    press("Enter")
    expect(page.locator(".reply").nth(8)).to_be_focused()
    page.go_back()
    expect(page.locator(".summary")).to_be_focused()
    press("Escape")
    expect(plot).to_be_focused()
    expect(plot).to_be_in_viewport()


@pytest.mark.parametrize("how", ["menu", "chart"])
def test_a_link_to_a_problem_does_not_filter_the_next_step(visit, ranked, how):
    page = visit(f"{ranked}#eval=30")
    page.get_by_role("link", name="2 at step 10").first.press("Enter")
    expect(page.locator("section h3")).to_have_text(["Group 0, problem p1: mean reward 2"])
    expect(page.get_by_role("heading", name="Transcripts")).to_be_focused()
    if how == "menu":
        page.locator("#step").select_option("25")
    else:
        page.get_by_label("Show").select_option("cut")
        page.get_by_label("Read step").fill("25")
        page.locator("#open-step").click()
    expect(page.locator(".summary")).to_contain_text("Step 25: 1 group and 3 replies")
    expect(page.locator(".reply")).to_have_count(3)


def test_checkpoints_and_ungraded_replies_show_with_the_scores(visit, ranked):
    page = visit(ranked, **PHONE)
    expect(page.get_by_text("best checkpoint: eval_reward 7.500")).to_be_in_viewport(ratio=1)
    expect(page.locator("#checkpoints")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("heading", name="Pass rate")).to_have_count(0)
    expect(page.locator(".summary")).to_contain_text("mean reward 13 (1 of 3 replies not graded)")
    for title, step in (("Reward", 19), ("Evaluation", 20)):
        figure = chart(page, title)
        expect(figure.locator(".flag")).to_have_text(["▲", "★", "▲"])
        x = figure.locator(".best").evaluate("flag => flag.offsetLeft")
        figure.locator(".plot").tap(position={"x": x, "y": 80})
        caption = figure.locator("figcaption")
        expect(caption).to_contain_text(f"step {step} ")
        expect(caption).to_contain_text("(1 not graded) ★ Checkpoint 20 is the best")


def test_three_runs_fit_a_phone_and_the_best_is_marked(visit, sweep):
    page = visit(sweep, **PHONE)
    for rate, score in ((0.0101, "-3.000"), (0.0103, "-1.000"), (0.0102, "-2.000")):
        row = page.locator("#runs tr", has_text=f"rates-{rate}")
        for text in (f"rates-{rate}", f"-4.500 → {score}", f"learning_rate {rate}"):
            expect(row.get_by_text(text)).to_be_in_viewport(ratio=1)
        expect(row.locator("mark")).to_have_count(int(rate == 0.0103))
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_line_of_a_sweep_opens_its_own_run(visit, sweep):
    page = visit(sweep)
    reward = chart(page, "Reward: training")
    x = place_of(page, reward, 10)["x"]
    for y, number, rate in ((25, 1, 0.0103), (145, 0, 0.0101), (85, 2, 0.0102)):
        reward.locator(".plot").dblclick(position={"x": x, "y": y})
        expect(page.locator(".summary code")).to_contain_text(f"rates-{rate} --step 10")
        expect(page.locator("[name=run]")).to_have_value(str(number))
    for key in ("Escape", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".summary code")).to_contain_text("rates-0.0103 --step 10")


def test_every_trained_reply_of_an_episode_is_shown_as_text(visit, model, tmp_path):
    asked = problem(1)
    call = {"function": {"name": "multiply", "arguments": '{"a": <b>1'}}
    dropped = [*asked.messages, {"role": "assistant", "content": "", "tool_calls": [call]}]
    judge = [{"role": "user", "content": "Check it."}, {"role": "assistant", "content": "<i>Fine"}]
    both = group(asked, [1.0, 0.0])
    first, second = both.episodes
    first = dataclasses.replace(first, traces=first.traces * 3, other_transcripts=(dropped, judge))
    played.write(model, tmp_path, {0: [dataclasses.replace(both, episodes=(first, second))]})
    page = visit(f"{write_report(str(tmp_path))}#find=fine", **PHONE)
    expect(page.locator(".reply")).to_have_count(1)
    expect(page.locator(".reply")).to_contain_text("It is 7.")
    expect(page.locator(".other h4").last).to_have_text("Also trained in this episode (2 of 2)")
    expect(page.locator(".other .text")).to_have_text(
        ['[calls] multiply({"a": <b>1)', "Check it.", "<i>Fine"]
    )


def test_each_turn_shows_its_own_reward_and_decides_whether_there_is_signal(visit, model, tmp_path):
    both = group(problem(1), [0.0, 0.0])
    episodes = []
    for one, reward in zip(both.episodes, (1.0, -1.0), strict=True):
        credit = ReplyCredit(0, 2, 4, 0, 4, False, reward, "<b>seller", reward / 2)
        episodes.append(dataclasses.replace(one, replies=(credit,)))
    groups = [dataclasses.replace(both, episodes=tuple(episodes)), group(problem(2), [0.0, 0.0])]
    played.write(model, tmp_path, {0: groups})
    page = visit(f"{write_report(str(tmp_path))}#show=signal&order=sampled", **PHONE)
    expect(page.locator(".reply .role", has_text="seller")).to_have_text(
        [
            "assistant (<b>seller, reward 1.000, advantage +0.500)",
            "assistant (<b>seller, reward -1.000, advantage -0.500)",
        ]
    )
    expect(page.locator(".reply")).to_have_count(2)
    expect(page.locator(".better, .worse")).to_have_count(0)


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
    page.get_by_text("Settings that differ").click()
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
