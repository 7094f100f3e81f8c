// Draws a chart with BokehJS. The page draws titles and legends, so no run's text reaches Bokeh.

const MAX_POINTS = 300;
const MAX_DOTS = 25;

Bokeh.set_log_level("warn");

// Returns the points of a line between two steps. If there are too many to see, neighbours are
// averaged, and a band spans their lowest and highest values, so that one bad step still shows.
function visiblePoints(line, [first, last]) {
  const start = Math.max(firstFrom(line.steps, first) - 1, 0);
  const end = Math.min(firstFrom(line.steps, last) + 1, line.steps.length);
  const count = Math.min(end - start, MAX_POINTS);
  const edge = (part) => start + Math.floor((part * (end - start)) / count);
  const points = { x: [], y: [], low: [], high: [] };
  for (let part = 0; part < count; part++) {
    const index = edge(part);
    const stop = edge(part + 1);
    const values = line.values.slice(index, stop);
    const error = line.errors?.[index] ?? 0;
    points.x.push((line.steps[index] + line.steps[stop - 1]) / 2);
    points.y.push(values.reduce((sum, value) => sum + value) / values.length);
    points.low.push(Math.min(...values) - error);
    points.high.push(Math.max(...values) + error);
  }
  return { points, isThinned: count < end - start };
}

function addLine(figure, line) {
  const { points, isThinned } = line;
  const source = new Bokeh.ColumnDataSource({ data: points });
  const [x, y, low, high] = ["x", "y", "low", "high"].map((field) => ({ field }));
  const color = colorOf(line.color);
  const hasDots = points.x.length <= MAX_DOTS;
  if (isThinned || (line.errors && !hasDots)) {
    figure.varea({ x, y1: low, y2: high, source, fill_color: color, fill_alpha: 0.18 });
  } else if (line.errors) {
    figure.segment({ x0: x, x1: x, y0: low, y1: high, source, line_color: color, line_width: 2 });
  }
  // Between a few points, the line is only a guide to the eye.
  const line_alpha = hasDots ? 0.45 : 1;
  const line_dash = line.color < PALETTE.length ? [] : [5, 3];
  figure.line({ x, y, source, line_color: color, line_width: 1.7, line_alpha, line_dash });
  if (hasDots) figure.scatter({ x, y, source, size: 6, fill_color: color, line_color: null });
}

function addMarks(figure, marks, color) {
  const data = {
    x: marks.map((mark) => mark.step),
    color: marks.map((mark) => mark.color ?? color),
  };
  const source = new Bokeh.ColumnDataSource({ data });
  const style = { line_color: { field: "color" }, line_width: 1.5, line_dash: "dashed" };
  figure.vspan({ field: "x" }, { source, ...style }).name = "marks";
}

function applyTheme(figure, theme) {
  const soft = theme.getPropertyValue("--soft");
  for (const axis of [...figure.below, ...figure.left]) {
    axis.setv({
      axis_line_color: null,
      major_tick_line_color: null,
      minor_tick_line_color: null,
      major_label_text_color: soft,
      major_label_text_font: "system-ui, sans-serif",
      major_label_text_font_size: "12px",
      major_label_standoff: 0,
    });
  }
  figure.below[0].ticker.setv({ min_interval: 1 });
  figure.below[0].formatter.setv({ use_scientific: false });
  figure.left[0].ticker.setv({ desired_num_ticks: 4 });
  figure.left[0].formatter = new Bokeh.PrintfTickFormatter({ format: "%.6g" });
  figure.xgrid.grid_line_color = null;
  figure.ygrid.grid_line_color = theme.getPropertyValue("--line");
}

// Bokeh would centre a level line in a span of 2, which puts a pass rate of 1 on an axis up to 2.
function levelRange(lines) {
  const values = new Set(lines.flatMap(({ points }) => [...points.low, ...points.high]));
  if (values.size !== 1) return {};
  const [level] = values;
  const [low, high] = level < 0 ? [level, 0] : [0, level || 1];
  return { y_range: [low - 0.06 * (high - low), high + 0.06 * (high - low)] };
}

// Draws lines that have their `visiblePoints`. Resolves to Bokeh's view of the plot, which knows
// where on it each step lies.
async function drawPlot(target, lines, marks, range) {
  const theme = getComputedStyle(target);
  const margin = Math.max(range[1] - range[0], 1) * 0.02;
  const figure = Bokeh.Plotting.figure({
    width: target.clientWidth,
    height: target.clientHeight,
    x_range: [range[0] - margin, range[1] + margin],
    ...levelRange(lines),
    tools: [],
    toolbar_location: null,
    background_fill_color: null,
    border_fill_color: null,
    outline_line_color: null,
    min_border_left: 44,
    min_border_right: 14,
    min_border_top: 14,
    min_border_bottom: 26,
  });
  applyTheme(figure, theme);
  for (const line of lines.toReversed()) addLine(figure, line);
  if (marks.length) addMarks(figure, marks, theme.getPropertyValue("--bad"));
  const holder = new Bokeh.Document();
  holder.config.notifications = null; // Bokeh's notification element would outlast the plot.
  holder.add_root(figure);
  const [view] = await Bokeh.Plotting.show(holder, target);
  return view;
}
