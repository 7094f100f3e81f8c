// Makes the charts interactive. They share one cursor and one range of steps, and each is drawn
// when it comes into view.

const MIN_DRAG_PIXELS = 8;
const KEY_MOVES = {
  ArrowLeft: -1, ArrowDown: -1, PageDown: -10, Home: -Infinity,
  ArrowRight: 1, ArrowUp: 1, PageUp: 10, End: Infinity,
};

function unpackLine(line, place) {
  let step = 0;
  const steps = line.gaps.map((gap) => (step += gap));
  return { ...line, steps, color: line.color ?? place, isShown: true };
}

function shownValue(value) {
  const isTiny = value !== 0 && Math.abs(value) < 1e-4;
  return isTiny ? value.toExponential() : String(value);
}

class Chart {
  constructor(board, figure, data, marks) {
    this.board = board;
    this.split = data.isHeldOut ? "eval" : "train";
    this.lines = data.lines.map(unpackLine);
    this.marks = marks.filter((mark) => data.isHeldOut || !mark.isHeldOut);
    this.plot = figure.querySelector(".plot");
    this.caption = figure.querySelector("figcaption");
    this.canvas = element("div", "canvas");
    this.cursor = element("div", "cursor");
    this.span = element("div", "span");
    this.cursor.hidden = this.span.hidden = true;
    this.plot.append(this.canvas, this.cursor, this.span);
    this.drawing = Promise.resolve();
    this.listen();
    this.updateCaption();
  }

  // The steps at which any line of this chart has a value.
  get steps() {
    if (this.lines.length === 1) return this.lines[0].steps;
    this.allSteps ??= Float64Array.from(new Set(this.lines.flatMap((line) => line.steps))).sort();
    return this.allSteps;
  }

  // The step of this chart that is nearest to the cursor.
  get step() {
    return this.steps[nearestIndex(this.steps, this.board.step)];
  }

  listen() {
    const on = (name, listener) => this.plot.addEventListener(name, listener);
    on("pointerdown", (event) => {
      this.point(event);
      if (event.pointerType !== "mouse" || event.button !== 0) return;
      this.dragFrom = event.offsetX;
      this.plot.setPointerCapture(event.pointerId);
    });
    on("pointermove", (event) => this.point(event));
    on("pointerup", (event) => this.drop(event));
    on("dblclick", () => this.board.openTranscripts(this.split, this.step));
    on("keydown", (event) => this.press(event));
  }

  stepAt(pixel) {
    return this.view.frame.x_scale.invert(pixel);
  }

  point({ offsetX }) {
    if (!this.view) return;
    const [first, last] = this.board.range;
    const step = Math.min(Math.max(this.stepAt(offsetX), first), last);
    this.board.moveTo(this.steps[nearestIndex(this.steps, step)], this.split);
    if (this.dragFrom === undefined) return;
    this.span.hidden = false;
    this.span.style.left = `${Math.min(this.dragFrom, offsetX)}px`;
    this.span.style.width = `${Math.abs(offsetX - this.dragFrom)}px`;
  }

  drop({ offsetX }) {
    if (this.view && Math.abs(offsetX - this.dragFrom) >= MIN_DRAG_PIXELS) {
      const ends = [this.stepAt(this.dragFrom), this.stepAt(offsetX)];
      this.board.zoom([Math.floor(Math.min(...ends)), Math.ceil(Math.max(...ends))]);
    }
    this.dragFrom = undefined;
    this.span.hidden = true;
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") this.board.openTranscripts(this.split, this.step);
    if (event.key === "Escape") this.board.zoom(this.board.whole);
    if (!(event.key in KEY_MOVES)) return;
    event.preventDefault();
    const wanted = nearestIndex(this.steps, this.board.step) + KEY_MOVES[event.key];
    const index = Math.min(Math.max(wanted, 0), this.steps.length - 1);
    this.board.moveTo(this.steps[index], this.split);
  }

  // Writes each line's value at the cursor into the caption. A line with no value there shows its
  // nearest one, with that one's step.
  updateCaption() {
    const step = this.step;
    const keys = this.lines.map((line) => this.key(line, step));
    const marks = this.marks.filter((mark) => mark.step === step);
    const texts = [...new Set(marks.map((mark) => mark.text))].slice(0, 3);
    const notes = texts.map((text) => element("span", "mark", text));
    this.caption.replaceChildren(element("span", "soft", `step ${step}`), " ", ...keys, ...notes);
    this.plot.ariaValueNow = step;
    this.plot.ariaValueText = this.caption.textContent;
    this.placeCursor(step);
  }

  key(line, step) {
    const index = nearestIndex(line.steps, step);
    const error = line.errors?.[index];
    let text = shownValue(line.values[index]);
    if (error != null) text += ` ± ${Number(error.toPrecision(2))}`;
    const value = element("b", "", text);
    const key = button("key", () => this.toggle(line), `${line.name} `, value, " ");
    if (line.steps[index] !== step) key.append(element("small", "", `at ${line.steps[index]} `));
    key.style.setProperty("--color", colorOf(line.color));
    key.ariaPressed = line.isShown;
    key.title = "Hide or show this line";
    return key;
  }

  toggle(line) {
    line.isShown = !line.isShown;
    this.redraw();
    this.updateCaption();
    this.caption.querySelectorAll(".key")[this.lines.indexOf(line)].focus();
  }

  placeCursor(step) {
    const [first, last] = this.board.range;
    this.cursor.hidden = !this.view || !this.board.isPointing || step < first || step > last;
    if (!this.cursor.hidden) this.cursor.style.left = `${this.view.frame.x_scale.compute(step)}px`;
  }

  redraw() {
    this.isStale = true;
    this.refresh();
  }

  refresh() {
    if (!this.isInView) return;
    this.updateCaption();
    this.drawing = this.drawing.then(async () => {
      if (!this.isStale) return;
      this.isStale = false;
      const old = this.view;
      const lines = this.lines.filter((line) => line.isShown);
      const view = await drawPlot(this.canvas, lines, this.marks, this.board.range);
      old?.model.document.clear();
      await view.ready;
      this.view = view;
      this.plot.dataset.drawn = this.board.range.join(" to ");
      this.updateCaption();
    });
  }
}

// All the charts, with the cursor, the zoom and the controls that they share.
class Board {
  constructor({ runs, charts }) {
    const lastOf = (line) => line.gaps.reduce((sum, gap) => sum + gap);
    this.whole = [0, Math.max(1, ...charts.flatMap((chart) => chart.lines.map(lastOf)))];
    this.range = this.whole;
    this.step = this.whole[1];
    this.input = document.getElementById("cursor");
    this.link = document.getElementById("open-step");
    this.zoomOut = document.getElementById("zoom-out");

    const marks = runs.flatMap((run, number) => {
      if (runs.length === 1) return run.marks;
      const color = colorOf(number);
      return run.marks.map((mark) => ({ ...mark, color, text: `${run.name}: ${mark.text}` }));
    });
    const figures = document.querySelectorAll("figure");
    this.charts = charts.map((data, place) => new Chart(this, figures[place], data, marks));
    this.listen();
  }

  listen() {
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
    this.input.max = this.whole[1];
    this.input.addEventListener("input", () => {
      if (this.input.value !== "") this.moveTo(Math.round(this.input.valueAsNumber), "train");
    });
    this.zoomOut.addEventListener("click", () => this.zoom(this.whole));
    this.link.addEventListener("click", (event) => {
      event.preventDefault();
      this.openTranscripts(this.split, this.step);
    });
  }

  moveTo(step, split) {
    if (this.isPointing && step === this.step && split === this.split) return;
    Object.assign(this, { step, split, isPointing: true });
    if (this.input.valueAsNumber !== step) this.input.value = step;
    this.link.style.visibility = "visible";
    this.link.href = address.ofStep(split, step);
    this.link.textContent = `${split === "eval" ? "Evaluation" : "Transcripts of step"} ${step}`;
    for (const chart of this.charts) chart.updateCaption();
  }

  zoom([first, last]) {
    const range = [Math.max(first, 0), Math.min(last, this.whole[1])];
    if (range[0] >= range[1]) return;
    this.range = range;
    this.zoomOut.disabled = String(range) === String(this.whole);
    this.redraw();
  }

  redraw() {
    for (const chart of this.charts) chart.redraw();
  }

  openTranscripts(split, step) {
    location.hash = address.ofStep(split, step);
    scrollToTranscripts();
  }
}

report.then((data) => data.charts.length && new Board(data));
