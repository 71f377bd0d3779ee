// The timeline, drawn with BokehJS from what __init__.py wrote. It is one plot whose lanes lie under each other,
// with x in seconds and y in pixels from the top. Scores are levels from 1 to 255, and 0 is no decision.

const COLOURS = {
  attack: "#f0a830",
  missed: "#e0605a",
  fault: "#7b3fb3",
  alert: "#1f66ad",
  false: "#c62f2f",
  action: "#1d7f8c",
  service: "#237a3c",
  ink: "#222b35",
  grey: "#aab2bb",
};
const MOST_LANES = 10; // of one kind of mark; further names share the last
const LABEL = 15; // the heights of a lane's label, a bar, a detector's scores, a curve and the map of hosts
const BAR = 7;
const SCORES = 66;
const CURVE = 44;
const GAP = 4;
const MOST_MAP = 160;
const NAMED_ROW = 14; // the height of a host's row, if there is room to name them all
const AXIS = 28;
const SIDE = 12;
const REACH = 8; // how near a tap must come to a mark
const AROUND_S = 30; // the least that is shown on either side of a mark

function clock(seconds) {
  const pad = (number) => String(Math.floor(number)).padStart(2, "0");
  return `${Math.floor(seconds / 3600)}:${pad((seconds / 60) % 60)}:${pad(seconds % 60)}`;
}

// By level, as RGBA bytes: grey for no decision, then white to pale blue up to the threshold, then dark blue.
function mapColours(alerting) {
  const bytes = new Uint8Array(4 * 256);
  for (let level = 1; level < 256; level++) {
    const depth = (level / alerting) ** 2;
    const pale = [255 - 85 * depth, 255 - 50 * depth, 255 - 17 * depth, 255];
    bytes.set(level < alerting ? pale : [31, 102, 173, 255], 4 * level);
  }
  bytes.set([170, 178, 187, 255]);
  return new Uint32Array(bytes.buffer);
}

class Timeline {
  constructor(run, marks, levels) {
    Object.assign(this, { run, marks, levels, colours: mapColours(run.alerting) });
    this.attacks = marks.filter((mark) => mark.kind === "attack");
    this.chart = document.getElementById("chart");
    this.detector = document.getElementById("detector");
    this.host = document.getElementById("host");
    this.chosen = null; // a mark
    this.last = 1.005 * marks.reduce((last, mark) => Math.max(last, mark.start), run.duration); // the last alerts
    for (const detector of run.detectors) detector.rowOf = new Map(detector.agents.map((agent, row) => [agent, row]));
    Bokeh.logger.set_level("warn");
    this.layOut();
    this.makePlot();
    this.connect();
    this.drawMarks();
    this.drawScores();
  }

  async show() {
    const view = await Bokeh.Plotting.show(this.plot, this.chart);
    view.canvas_view.events_el.style.touchAction = "pan-y"; // or a phone could not scroll past the chart
    this.chart.append(...this.labels);
    this.followPointer();
    await view.ready;
  }

  followPointer() {
    const read = ({ x, y }) => (document.getElementById("readout").textContent = this.describe(x, y));
    const choose = ({ x, y }) => {
      const mark = this.markAt(x, y);
      if (mark) this.visit(mark);
    };
    this.plot.js_event_callbacks = {
      mousemove: [{ execute: read }],
      tap: [{ execute: read }, { execute: choose }],
      doubletap: [{ execute: ({ x }) => this.zoom(x, 1 / 3) }],
    };
  }

  // Gives each mark with a lane its `top`, and each detector, curve and the map theirs.
  layOut() {
    this.labels = [];
    this.lanes = [];
    let y = 0;
    const addLane = (text, height, weight = 400) => {
      const top = y + LABEL;
      const label = this.addLabel(text, y + 1, weight);
      y = top + height + GAP;
      this.lanes.push([top, top + height]);
      return { top, label };
    };
    for (const [kind, own] of Map.groupBy(this.marks.filter((mark) => mark.lane), (mark) => mark.kind)) {
      const names = [...new Set(own.map((mark) => mark.lane))];
      const apart = names.length > MOST_LANES ? names.slice(0, MOST_LANES - 1) : names;
      const tops = new Map(apart.map((name) => [name, addLane(`${kind}: ${name}`, BAR).top]));
      const rest = apart.length < names.length && addLane(`${names.length - apart.length} other ${kind}s`, BAR).top;
      for (const mark of own) mark.top = tops.get(mark.lane) ?? rest;
    }
    for (const detector of this.run.detectors) {
      detector.top = addLane(`${detector.name}, threshold ${detector.threshold}`, SCORES, 600).top;
    }
    for (const curve of this.run.curves) curve.top = addLane(curve.label, CURVE, 600).top;
    const height = Math.min(this.run.hosts.length * NAMED_ROW, MOST_MAP);
    this.map = { height, ...addLane("", height, 600) };
    const every = Math.ceil((this.run.hosts.length * NAMED_ROW) / height);
    for (let agent = 0; agent < this.run.hosts.length; agent += every) {
      if (this.rowTop(agent) + NAMED_ROW <= y) this.addLabel(this.run.hosts[agent], this.rowTop(agent), 400);
    }
    this.height = y;
  }

  addLabel(text, top, weight) {
    const label = element("span", { className: "label" }, text);
    Object.assign(label.style, { top: `${top}px`, fontWeight: weight });
    this.labels.push(label);
    return label;
  }

  rowTop(agent) {
    return this.map.top + (agent * this.map.height) / this.run.hosts.length;
  }

  heightOf(detector, level) {
    return level ? detector.top + SCORES - 3 - (level / 255) * (SCORES - 6) : NaN;
  }

  makePlot() {
    const { Range1d, PanTool, WheelZoomTool, AdaptiveTicker, NumeralTickFormatter } = Bokeh.Models;
    this.range = new Range1d({ start: 0, end: this.last, bounds: [0, this.last], min_interval: 2 * this.run.window });
    const zoom = new WheelZoomTool({ dimensions: "width", modifiers: { ctrl: true }, maintain_focus: false });
    this.plot = Bokeh.Plotting.figure({
      x_range: this.range,
      y_range: new Range1d({ start: this.height, end: 0 }),
      y_axis_type: null,
      height: this.height + AXIS,
      sizing_mode: "stretch_width",
      min_border_top: 0,
      min_border_bottom: AXIS,
      min_border_left: SIDE,
      min_border_right: SIDE,
      outline_line_color: null,
      toolbar_location: null,
      tools: [new PanTool({ dimensions: "width" }), zoom],
    });
    this.plot.toolbar.active_scroll = zoom;
    const [axis] = this.plot.below;
    const ticker = new AdaptiveTicker({ base: 60, mantissas: [1, 2, 5, 10, 15, 30], min_interval: 1 });
    ticker.setv({ num_minor_ticks: 0, desired_num_ticks: Math.ceil(this.chart.clientWidth / 130) });
    const formatter = new NumeralTickFormatter({ format: "00:00:00" });
    axis.setv({ ticker, formatter, major_label_text_font_size: "12px" });
    this.plot.xgrid.ticker = ticker;

    const add = (glyph, names, look = {}) => {
      const fields = Object.fromEntries(names.map((name) => [name, { field: name }]));
      const source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(names.map((name) => [name, []])) });
      this.plot.add_glyph(new Bokeh.Models[glyph]({ ...fields, ...look }), source);
      return (rows) => (source.data = Object.fromEntries(names.map((name, at) => [name, rows.map((row) => row[at])])));
    };
    // Each takes the rows that it is to draw, in place of those that it had.
    const setLanes = add("HStrip", ["y0", "y1"], { fill_color: "#f3f5f7", line_color: null });
    this.setMap = add("ImageRGBA", ["image", "x", "y", "dw", "dh"]);
    const sides = ["left", "right", "top", "bottom"];
    this.setBoxes = add("Quad", [...sides, "fill_color", "fill_alpha", "line_color"]);
    const setThresholds = add("HSpan", ["y"], { line_color: COLOURS.ink, line_dash: "dashed", line_alpha: 0.6 });
    this.setLines = add("MultiLine", ["xs", "ys", "line_color"]);
    this.setDots = add("Scatter", ["x", "y", "fill_color", "size"], { line_color: "white", line_width: 0.5 });
    setLanes(this.lanes);
    setThresholds(this.run.detectors.map((detector) => [this.heightOf(detector, this.run.alerting - 0.5)]));
  }

  connect() {
    const byId = (id) => document.getElementById(id);
    this.detector.append(...this.run.detectors.map(({ name }, number) => element("option", { value: number }, name)));
    this.host.append(...this.run.hosts.map((name, agent) => element("option", { value: agent }, name)));
    this.detector.onchange = this.host.onchange = () => {
      this.drawMarks();
      this.drawScores();
    };
    const middle = () => (this.range.start + this.range.end) / 2;
    byId("whole").onclick = () => this.look(0, this.last);
    byId("closer").onclick = () => this.zoom(middle(), 1 / 3);
    byId("further").onclick = () => this.zoom(middle(), 3);
    const step = (by) => {
      const place = this.attacks.indexOf(this.chosen);
      const from = place >= 0 ? place : this.attacks.filter((mark) => mark.start < this.range.start).length - (by > 0);
      this.visit(this.attacks.at((from + by) % this.attacks.length));
    };
    Object.assign(byId("previous"), { onclick: () => step(-1), hidden: !this.attacks.length });
    Object.assign(byId("next"), { onclick: () => step(1), hidden: !this.attacks.length });

    let due = false; // once for a change of both ends
    this.range.change.connect(() => {
      if (due) return;
      due = true;
      queueMicrotask(() => {
        due = false;
        this.drawScores();
      });
    });

    const keys = { attack: "attack", missed: "missed attack", alert: "alert", false: "false alert" };
    for (const { kind, lane } of this.marks) if (lane) keys[kind] = kind;
    keys.ink = "highest score of the chosen hosts";
    keys.grey = "of any host; warm-up; no decision";
    for (const [colour, words] of Object.entries(keys)) {
      const key = element("i", { className: "key" });
      key.style.background = COLOURS[colour];
      byId("keys").append(element("span", {}, key, words), " ");
    }
  }

  look(start, end) {
    const length = Math.min(Math.max(end - start, this.range.min_interval), this.last);
    start = Math.min(Math.max(start, 0), this.last - length);
    this.range.setv({ start, end: start + length });
  }

  zoom(time, factor) {
    this.look(time - (time - this.range.start) * factor, time + (this.range.end - time) * factor);
  }

  // Shows that mark's moment, its hosts' scores and its words.
  visit(mark) {
    this.chosen = mark;
    const lines = mark.lines.map(([lead, rest]) => element("p", {}, element("b", {}, `${lead}:`), " ", rest));
    document.getElementById("moment").replaceChildren(...lines);
    this.host.options[1].hidden = !mark.agents.length;
    this.host.value = mark.agents.length ? "marked" : "";
    if (mark.kind === "alert") this.detector.value = mark.detector;
    const around = Math.max(AROUND_S, 10 * this.run.window, (mark.end - mark.start) / 2);
    this.look(mark.start - around, mark.end + around);
    this.detector.onchange();
    document.getElementById("timeline").scrollIntoView();
  }

  chosenAgents() {
    if (this.host.value === "marked") return this.chosen.agents;
    return this.host.value ? [Number(this.host.value)] : null;
  }

  drawMarks() {
    const boxes = [];
    const shown = Number(this.detector.value);
    const band = ({ start, end }, { top }, colour, alpha, height = SCORES) => {
      return [start, end, top, top + height, colour, alpha, null];
    };
    const colourOf = (mark, detector) => COLOURS[mark.missed?.[detector] ? "missed" : mark.kind];
    const urgency = (mark) => Number(mark.missed?.[shown] ?? 0); // of marks that share a pixel, a miss shows
    for (const mark of this.marks.filter((mark) => mark.lane).sort((a, b) => urgency(a) - urgency(b))) {
      const colour = colourOf(mark, shown);
      boxes.push([mark.start, mark.end, mark.top, mark.top + BAR, colour, 1, mark === this.chosen ? "black" : colour]);
      if (!["attack", "fault"].includes(mark.kind)) continue;
      const alpha = mark.kind === "attack" ? 0.28 : 0.1;
      this.run.detectors.forEach((lane, number) => boxes.push(band(mark, lane, colourOf(mark, number), alpha)));
      for (const curve of this.run.curves) boxes.push(band(mark, curve, COLOURS[mark.kind], alpha, CURVE));
    }
    for (const lane of this.run.detectors) {
      boxes.push(band({ start: 0, end: this.run.warm_up }, lane, COLOURS.grey, 0.4));
      for (const span of lane.false) boxes.push([...span, lane.top, lane.top + 2, COLOURS.false, 1, COLOURS.false]);
    }
    if (this.chosen?.lane) {
      // Frames its hosts on the map, with one frame for those that follow each other.
      const { start, end, agents, kind } = this.chosen;
      const own = new Set(agents);
      for (const first of agents.filter((agent) => !own.has(agent - 1))) {
        let stop = first;
        while (own.has(stop)) stop++;
        boxes.push([start, end, this.rowTop(first), this.rowTop(stop), null, 0, COLOURS[kind]]);
      }
    }
    this.setBoxes(boxes);
    this.map.label.textContent = `${this.run.detectors[shown].name} on each host (dark: alerting)`;
  }

  // The visible part of a grid's rows, as the highest level in each of at most `most` bins, so that no alert is lost.
  visible(grid, rows, most) {
    const seconds = grid.step * this.run.window;
    const [from, to] = [this.range.start / seconds, this.range.end / seconds];
    const size = Math.ceil((to - from) / most);
    const first = Math.max(Math.floor(from / size) - 1, 0) * size;
    const stop = Math.min(Math.ceil(to) + size, grid.columns);
    const highest = new Uint8Array(Math.max(Math.ceil((stop - first) / size), 0));
    for (const row of rows) {
      const offset = grid.offset + row * grid.columns;
      for (let column = first; column < stop; column++) {
        const bin = Math.floor((column - first) / size);
        highest[bin] = Math.max(highest[bin], this.levels[offset + column]);
      }
    }
    return { highest, start: first * seconds, width: size * seconds };
  }

  rowsOf(detector, agents) {
    return agents.map((agent) => detector.rowOf.get(agent)).filter((row) => row !== undefined);
  }

  levelIn(grid, row, window) {
    const column = Math.floor(window / grid.step);
    if (row === undefined || column < 0 || column >= grid.columns) return 0;
    return this.levels[grid.offset + row * grid.columns + column];
  }

  levelAt(detector, agent, window) {
    return this.levelIn(detector.by_host, detector.rowOf.get(agent), window);
  }

  drawScores() {
    const agents = this.chosenAgents();
    const pixels = this.chart.clientWidth - 2 * SIDE;
    const lines = [];
    const addLine = (grid, rows, heightOf, colour) => {
      const { highest, start, width } = this.visible(grid, rows, pixels);
      const xs = Array.from(highest, (_, bin) => Math.min(start + (bin + 1) * width, this.run.duration));
      lines.push([xs, Array.from(highest, heightOf), colour]);
    };
    for (const detector of this.run.detectors) {
      const heightOf = (level) => this.heightOf(detector, level);
      addLine(detector.highest, [0], heightOf, agents ? COLOURS.grey : COLOURS.ink);
      if (agents) addLine(detector.by_host, this.rowsOf(detector, agents), heightOf, COLOURS.ink);
    }
    for (const { grid, top, falls } of this.run.curves) {
      const heightOf = (level) => (level ? top + 1 + ((falls ? level : 256 - level) / 256) * (CURVE - 2) : NaN);
      addLine(grid, [0], heightOf, COLOURS.service);
    }
    this.setLines(lines);
    this.drawAlerts(pixels);
    this.drawMap(pixels);
  }

  // One dot for each few pixels: a false alert's or the chosen one's, if there is one there.
  drawAlerts(pixels) {
    const { start, end } = this.range;
    const places = new Map();
    for (const mark of this.marks) {
      if (mark.kind !== "alert" || mark.start < start || mark.start > end) continue;
      const detector = this.run.detectors[mark.detector];
      const y = this.heightOf(detector, this.levelAt(detector, mark.agents[0], mark.window));
      const place = Math.round(((mark.start - start) / (end - start)) * (pixels / 3)) * 1e4 + Math.round(y / 3);
      const held = places.get(place)?.mark;
      if (!held || mark === this.chosen || (mark.false && held !== this.chosen)) places.set(place, { mark, y });
    }
    this.dots = [...places.values()].sort((a, b) => a.mark.false - b.mark.false);
    const size = (mark) => (mark === this.chosen ? 13 : end - start > pixels * this.run.window ? 5 : 8);
    this.setDots(this.dots.map(({ mark, y }) => [mark.start, y, COLOURS[mark.false ? "false" : "alert"], size(mark)]));
  }

  drawMap(pixels) {
    const detector = this.run.detectors[this.detector.value];
    const hosts = this.run.hosts.length;
    const height = Math.min(hosts, this.map.height);
    const lines = Array.from({ length: height }, () => []);
    for (const [agent, row] of detector.rowOf) lines[Math.floor((agent * height) / hosts)].push(row);
    const pooled = lines.map((rows) => this.visible(detector.by_host, rows, pixels));
    const { highest: { length }, start, width } = pooled[0];
    if (!length) return this.setMap([]);
    const image = new Uint32Array(height * length);
    pooled.forEach(({ highest }, line) => {
      if (lines[line].length) image.set(Uint32Array.from(highest, (level) => this.colours[level]), line * length);
    });
    const grid = Bokeh.require("core/util/ndarray").ndarray(image, { dtype: "uint32", shape: [height, length] });
    this.setMap([[grid, start, this.map.top, length * width, this.map.height]]);
  }

  markAt(time, y) {
    const scale = (this.chart.clientWidth - 2 * SIDE) / (this.range.end - this.range.start);
    const across = (mark) => Math.max(mark.start - time, time - mark.end, 0) * scale;
    const candidates = [
      ...this.dots.map((dot) => [Math.hypot(across(dot.mark), dot.y - y), dot.mark]),
      ...this.marks.filter((mark) => y > mark.top - LABEL && y < mark.top + BAR).map((mark) => [across(mark), mark]),
    ];
    return candidates.filter(([away]) => away < REACH).sort((a, b) => a[0] - b[0])[0]?.[1];
  }

  describe(time, y) {
    const mark = this.markAt(time, y);
    if (mark) return mark.lines.slice(0, mark.kind === "alert" ? 2 : 1).map((line) => line.join(": ")).join(" ");
    const onMap = y >= this.map.top;
    const window = Math.floor(time / this.run.window - (onMap ? 0 : 0.5));
    if (window < 0 || time > this.run.duration) return "";
    const when = clock((window + 1) * this.run.window);
    const about = (value) => `about ${Number(value.toPrecision(2))}`;
    const curve = this.run.curves.find(({ top }) => y > top - LABEL && y < top + CURVE);
    if (curve) {
      const level = this.levelIn(curve.grid, 0, window);
      return `${when}: ${level ? about(curve.values[level]) + curve.unit : "none"}`;
    }
    let detector = this.run.detectors.find(({ top }) => y > top - LABEL && y < top + SCORES);
    let agents = this.chosenAgents() ?? detector?.agents;
    if (onMap) {
      detector = this.run.detectors[this.detector.value];
      agents = [Math.floor(((y - this.map.top) / this.map.height) * this.run.hosts.length)];
    }
    if (!detector) return "";
    const level = (agent) => this.levelAt(detector, agent, window);
    const agent = agents.reduce((best, other) => (level(other) > level(best) ? other : best));
    const score = `${about(detector.values[level(agent)])} on ${this.run.hosts[agent]}`;
    return `${when}, ${detector.name}: ${level(agent) ? score : "no decision"}`;
  }
}
