// One interactive chart: its pointer, its keys, its caption and its checkpoints. It is drawn when
// it comes into view. board.js holds what all charts share.

const MIN_DRAG_PIXELS = 8;
const KEY_MOVES = {
  ArrowLeft: -1, ArrowDown: -1, PageDown: -10, Home: -Infinity,
  ArrowRight: 1, ArrowUp: 1, PageUp: 10, End: Infinity,
};

function unpackLine(line, place) {
  let step = 0;
  const steps = line.gaps.map((gap) => (step += gap));
  return { ...line, steps, color: line.run ?? place, isShown: true };
}

function shownValue(value) {
  const isTiny = value !== 0 && Math.abs(value) < 1e-4;
  return isTiny ? value.toExponential() : String(value);
}

// Returns the distance from a pixel to the path through some others.
function distanceToPath([x, y], xs, ys) {
  const toSegment = (_, end) => {
    const start = Math.max(end - 1, 0);
    const [dx, dy] = [xs[end] - xs[start], ys[end] - ys[start]];
    const along = ((x - xs[start]) * dx + (y - ys[start]) * dy) / (dx * dx + dy * dy || 1);
    const share = clamp(along, 0, 1);
    return Math.hypot(xs[start] + share * dx - x, ys[start] + share * dy - y);
  };
  return Math.min(...xs.map(toSegment));
}

class ChartView {
  constructor(board, figure, data) {
    this.board = board;
    this.lines = data.lines.map(unpackLine);
    const hasHeldOut = this.lines.some((line) => line.split === "eval");
    const hasTraining = this.lines.some((line) => line.split === "train");
    this.marks = board.marks.filter((mark) => !hasTraining || !mark.isHeldOut);
    // Step s makes the weights that are evaluated, and saved, at s + 1.
    const lag = hasHeldOut ? 0 : 1;
    this.checkpoints = (data.isScore ? board.checkpoints : [])
      .filter((checkpoint) => checkpoint.step >= lag)
      .map((checkpoint) => ({ ...checkpoint, step: checkpoint.step - lag }));

    this.plot = figure.querySelector(".plot");
    this.canvas = element("div", "canvas");
    this.canvas.inert = true; // Bokeh's own elements would take the focus, and drop it at a redraw.
    this.flags = element("div", "flags");
    this.cursor = element("div", "cursor");
    this.span = element("div", "span");
    this.cursor.hidden = this.span.hidden = true;
    this.plot.append(this.canvas, this.flags, this.cursor, this.span);

    // The caption's buttons are made once, since replacing one would drop the focus.
    this.caption = figure.querySelector("figcaption");
    this.stepLabel = element("span", "soft");
    this.keys = this.lines.map((line) => this.key(line));
    this.notes = element("div", "notes");
    this.caption.append(this.stepLabel, " ", ...this.keys, this.notes);

    this.drawing = Promise.resolve();
    this.listen();
  }

  // The steps at which any line of this chart has a value.
  get steps() {
    return (this.allSteps ??= sortedUnion(this.lines.map((line) => line.steps)));
  }

  // The step of this chart that is nearest to the cursor.
  get step() {
    return nearest(this.steps, this.board.cursor.step);
  }

  // Returns a step of this chart as a place, in the chosen run if that has the step.
  placeAt(step) {
    const lines = this.lines.filter((line) => nearest(line.steps, step) === step);
    const { run, split } = lines.find((line) => line.run === this.board.place.run) ?? lines[0];
    return { run: run ?? 0, split, step };
  }

  listen() {
    const on = (name, listener) => this.plot.addEventListener(name, listener);
    on("pointerdown", (event) => this.grab(event));
    on("pointermove", (event) => this.move(event));
    on("pointerup", (event) => this.drop(event));
    on("pointercancel", () => this.release());
    on("pointerleave", () => this.board.point(null));
    on("dblclick", () => this.board.open());
    on("keydown", (event) => this.press(event));
  }

  stepAt(pixel) {
    return clamp(this.view.frame.x_scale.invert(pixel), ...this.board.range);
  }

  // Returns the place that a click means. Among several runs, it is on the nearest run's line.
  placeUnder({ offsetX, offsetY }) {
    const step = this.stepAt(offsetX);
    if (!this.board.isComparison || !this.drawn.length) {
      return this.placeAt(nearest(this.steps, step));
    }
    const { x_scale, y_scale } = this.view.frame;
    const distances = this.drawn.map(({ points: { x, y } }) =>
      distanceToPath([offsetX, offsetY], x_scale.v_compute(x), y_scale.v_compute(y)),
    );
    const { run, split, steps } = this.drawn[distances.indexOf(Math.min(...distances))];
    return { run, split, step: nearest(steps, step) };
  }

  grab(event) {
    if (!this.view || event.button !== 0) return;
    this.dragFrom = event.offsetX;
    this.plot.setPointerCapture(event.pointerId);
  }

  isDragged({ offsetX }) {
    return Math.abs(offsetX - this.dragFrom) >= MIN_DRAG_PIXELS;
  }

  move(event) {
    const isMouse = event.pointerType === "mouse";
    // A finger that has not moved sideways may be starting to scroll the page.
    if (!this.view || !(isMouse || this.isDragged(event))) return;
    this.board.point(this.placeAt(nearest(this.steps, this.stepAt(event.offsetX))));
    this.span.hidden = !(isMouse && this.isDragged(event));
    this.span.style.left = `${Math.min(this.dragFrom, event.offsetX)}px`;
    this.span.style.width = `${Math.abs(event.offsetX - this.dragFrom)}px`;
  }

  drop(event) {
    if (event.pointerType === "mouse" && this.isDragged(event)) {
      const ends = [this.stepAt(this.dragFrom), this.stepAt(event.offsetX)];
      this.board.zoom([Math.floor(Math.min(...ends)), Math.ceil(Math.max(...ends))]);
    } else if (this.dragFrom !== undefined) {
      this.board.choose(this.placeUnder(event));
    }
    this.release();
  }

  release() {
    this.dragFrom = undefined;
    this.span.hidden = true;
  }

  press(event) {
    if (hasModifier(event) || !(event.key === "Enter" || event.key in KEY_MOVES)) return;
    event.preventDefault();
    const move = KEY_MOVES[event.key] ?? 0;
    if (this.board.isComparison && ["ArrowUp", "ArrowDown"].includes(event.key)) {
      return this.chooseLine(-move);
    }
    const index = nearestIndex(this.steps, this.board.place.step) + move;
    this.board.choose(this.placeAt(this.steps[clamp(index, 0, this.steps.length - 1)]));
    if (event.key === "Enter") this.board.open();
  }

  // Chooses the run whose line comes `move` places after the chosen run's.
  chooseLine(move) {
    const index = this.lines.findIndex((line) => line.run === this.board.place.run) + move;
    const { run, split, steps } = this.lines[clamp(index, 0, this.lines.length - 1)];
    this.board.choose({ run, split, step: nearest(steps, this.board.place.step) });
  }

  key(line) {
    const parts = [`${line.name} `, element("b", ""), " ", element("small", "")];
    const key = button("key", () => this.toggle(line), ...parts);
    key.style.setProperty("--color", colorOf(line.color));
    key.title = "Hide or show this line";
    return key;
  }

  toggle(line) {
    line.isShown = !line.isShown;
    this.redraw();
    this.updateCaption();
  }

  // Writes each line's value at the cursor into the caption, and what happened at that step.
  updateCaption() {
    const step = this.step;
    this.stepLabel.textContent = `step ${step}`;
    this.lines.forEach((line, place) => this.updateKey(this.keys[place], line, step));
    const notes = (items, className) => {
      const texts = new Set(items.filter((item) => item.step === step).map((item) => item.text));
      return [...texts].slice(0, 3).map((text) => element("div", className, text));
    };
    this.notes.replaceChildren(...notes(this.checkpoints, "saved"), ...notes(this.marks, "mark"));
    this.plot.ariaValueMax = this.steps.at(-1);
    this.plot.ariaValueNow = step;
    this.plot.ariaValueText = this.caption.textContent;
    this.cursor.hidden = !this.board.hasCursor || !this.placeOver(this.cursor, step);
  }

  // A line with no value at the step shows its nearest one, with that one's step.
  updateKey(key, line, step) {
    const index = nearestIndex(line.steps, step);
    const [value, remarks] = key.children;
    const error = line.errors?.[index];
    value.textContent = shownValue(line.values[index]);
    if (error != null) value.append(` ± ${Number(error.toPrecision(2))}`);
    remarks.textContent = line.steps[index] === step ? "" : `at ${line.steps[index]} `;
    if (line.ungraded?.[index]) remarks.append(`(${line.ungraded[index]} not graded) `);
    key.ariaPressed = line.isShown;
  }

  // Moves an element to a step of the plot, and returns whether that step is in view.
  placeOver(node, step) {
    const [first, last] = this.board.range;
    if (!this.view || step < first || step > last) return false;
    node.style.left = `${Math.round(this.view.frame.x_scale.compute(step))}px`;
    return true;
  }

  placeFlags() {
    const flags = [];
    for (const { step, isBest, color } of this.checkpoints) {
      const flag = element("div", isBest ? "flag best" : "flag", isBest ? "★" : "▲");
      flag.style.color = color ?? "";
      flag.dataset.step = step;
      if (this.placeOver(flag, step)) flags.push(flag);
    }
    this.flags.replaceChildren(...flags);
  }

  redraw() {
    this.isStale = true;
    this.refresh();
  }

  refresh() {
    if (!this.isInView) return;
    this.drawing = this.drawing.then(async () => {
      if (!this.isStale) return;
      this.isStale = false;
      const { range } = this.board;
      const shown = this.lines.filter((line) => line.isShown);
      const drawn = shown.map((line) => ({ ...line, ...visiblePoints(line, range) }));
      const view = await drawPlot(this.canvas, drawn, this.marks, range);
      this.view?.model.document.clear();
      await view.ready;
      Object.assign(this, { view, drawn });
      this.placeFlags();
      this.plot.dataset.drawn = range.join(" to ");
      this.updateCaption();
    });
  }
}
