// What all charts share: the chosen step, the cursor, the zoom, and the controls above them.
//
// A place is a run's number, a split and a step, and is always one that exists. A click, a tap or a
// key chooses one. Merely pointing at another shows its values, and leaves the choice as it is.

const MIN_ZOOM_STEPS = 4;

class Board {
  constructor({ runs, charts }) {
    this.runs = runs;
    this.isComparison = runs.length > 1;
    this.marks = this.ofAllRuns("marks");
    this.checkpoints = this.ofAllRuns("checkpoints").filter(
      (checkpoint) => checkpoint.isBest || !this.isComparison,
    );
    const figures = document.querySelectorAll("figure");
    this.charts = charts.map((data, place) => new ChartView(this, figures[place], data));

    const lines = this.charts.flatMap((chart) => chart.lines);
    this.range = this.whole = [0, Math.max(1, ...lines.map((line) => line.steps.at(-1)))];
    this.input = document.getElementById("cursor");
    this.runMenu = document.getElementById("chosen-run");
    this.link = document.getElementById("open-step");
    this.zoomOut = document.getElementById("zoom-out");
    this.cursor = this.place = this.nearestPlace(this.whole[1], 0);
    this.update();
    this.listen();
  }

  // Returns the marks or checkpoints of every run. Among several, each names its run.
  ofAllRuns(kind) {
    if (!this.isComparison) return this.runs[0][kind];
    return this.runs.flatMap((run, number) => {
      const color = colorOf(number);
      return run[kind].map((item) => ({ ...item, color, text: `${run.name}: ${item.text}` }));
    });
  }

  // Returns the step or evaluation nearest to `wanted`, among these runs or all. Of equally near
  // ones it is that of the run `preferred`, and a training step before an evaluation.
  nearestPlace(wanted, preferred, runs = this.runs.keys()) {
    const places = [preferred, ...runs].flatMap((run) =>
      ["train", "eval"].map((split) => {
        return { run, split, step: nearest(this.runs[run].stored[split], wanted) };
      }),
    );
    const distance = ({ step }) => Math.abs(step - wanted);
    const found = places.filter(({ step }) => step !== undefined);
    return found.sort((a, b) => distance(a) - distance(b))[0] ?? this.place;
  }

  listen() {
    this.observe();
    const typed = () => this.nearestPlace(this.input.valueAsNumber, this.place.run);
    this.input.max = this.whole[1];
    this.input.addEventListener("input", () => {
      if (this.input.value !== "") this.choose(typed(), { isTyping: true });
    });
    this.input.addEventListener("change", () => this.update());
    this.runMenu.addEventListener("change", () => {
      this.choose(this.nearestPlace(this.place.step, Number(this.runMenu.value), []));
    });
    this.link.addEventListener("click", (event) => {
      if (hasModifier(event)) return;
      event.preventDefault();
      this.open();
    });
    document.getElementById("zoom-in").addEventListener("click", () => this.zoomBy(0.5));
    this.zoomOut.addEventListener("click", () => this.zoom(this.whole));
    addEventListener("keydown", (event) => this.press(event));
  }

  observe() {
    const byPlot = new Map(this.charts.map((chart) => [chart.plot, chart]));
    const visibility = new IntersectionObserver((entries) => {
      for (const { target, isIntersecting } of entries) {
        byPlot.get(target).isInView = isIntersecting;
        byPlot.get(target).refresh();
      }
    });
    const sizes = new ResizeObserver((entries) => {
      for (const { target } of entries) byPlot.get(target).redraw();
    });
    for (const plot of byPlot.keys()) {
      sizes.observe(plot);
      visibility.observe(plot);
    }
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
  }

  press(event) {
    if (hasModifier(event)) return;
    const { key, target } = event;
    if (target.closest("#transcripts")) {
      // In a search box with text, Escape is the browser's way to clear it.
      const isSearching = target.type === "search" && target.value;
      if (key === "Escape" && !isSearching) (this.opener ?? this.charts[0].plot).focus();
    } else if (key === "Escape") {
      this.zoom(this.whole);
    } else if (key === "Enter") {
      if ([this.input, document.body].includes(target)) this.open();
    } else if (!target.matches("input, select")) {
      if (key === "+" || key === "=") this.zoomBy(0.5);
      if (key === "-") this.zoomBy(2);
    }
  }

  // Shows the values at a place that the pointer is over, or with null, at the chosen one again.
  point(place) {
    if (place && !this.isChosen) this.place = place;
    const cursor = place ?? this.place;
    if (this.hasCursor && JSON.stringify(cursor) === JSON.stringify(this.cursor)) return;
    Object.assign(this, { cursor, hasCursor: true });
    this.update();
  }

  choose(place, options) {
    Object.assign(this, { place, cursor: place, isChosen: true, hasCursor: true });
    const [first, last] = this.range;
    if (place.step < first || place.step > last) this.zoomBy(1);
    this.update(options);
  }

  update({ isTyping = false } = {}) {
    const { run, split, step } = this.place;
    if (!isTyping) this.input.value = step;
    this.runMenu.value = run;
    this.link.href = address.ofPlace(this.place);
    this.link.textContent = `${split === "eval" ? "Evaluation" : "Transcripts of step"} ${step}`;
    for (const chart of this.charts) chart.updateCaption();
  }

  // Multiplies the number of steps in view, and centres them on the chosen step.
  zoomBy(factor) {
    const [first, last] = this.range;
    const end = this.whole[1];
    const width = Math.min(Math.max(Math.round((last - first) * factor), MIN_ZOOM_STEPS), end);
    const start = clamp(Math.round(this.place.step - width / 2), 0, end - width);
    this.zoom([start, start + width]);
  }

  zoom(range) {
    if (range[0] >= range[1] || String(range) === String(this.range)) return;
    this.range = range;
    // A button that became `disabled` would drop the focus.
    this.zoomOut.ariaDisabled = String(range) === String(this.whole);
    this.redraw();
  }

  redraw() {
    for (const chart of this.charts) chart.redraw();
  }

  open() {
    this.opener = document.activeElement.closest("#curves :focus");
    this.choose(this.place);
    openTranscripts(address.ofPlace(this.place));
  }
}

report.then((data) => data.charts.length && new Board(data));
