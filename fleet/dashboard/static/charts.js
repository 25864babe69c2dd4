// Each chart is a function from the runs and their bins to layers of shapes. plot.js draws them.
// The colours are Okabe and Ito's, and whatever they tell apart also differs in shape or lightness.
"use strict";

const HUES = ["#D55E00", "#0072B2", "#E69F00", "#56B4E9", "#CC79A7", "#009E73", "#999999", "#F0E442", "#0072B2"];
const KINDS = ["non_finite", "replica_lost", "timeout", "prompt_too_long", "wrong_version", "invalid_prompt", "engine_error", "reward_error", "crashed_engine"];
const HATCHES = [null, "/", ".", "x", "\\", "-", "+", "|", "x"];
const HATCH_SIGNS = { "/": "▨", ".": "▒", x: "▩", "\\": "▧", "-": "▤", "+": "▦", "|": "▥" };
const MARKS = [
  ["quarantine", "◆", "diamond", ["replica_quarantined"], -0.25],
  ["restart", "■", "square", ["replica_restarting", "replica_failed"], 0],
  ["rollback", "▼", "inverted_triangle", ["rolled_back"], 0.25],
];
const LINES = [
  ["●", "circle", "solid"], ["◆", "diamond", "dashed", HUES[2]], ["■", "square", "dotted", HUES[5]], ["▲", "triangle", "dotdash", HUES[4]],
  ["▼", "inverted_triangle", "dashdot", HUES[0]], ["★", "star", "solid", HUES[6]],
];
const STAGES = ["stage", "drain", "load", "verify"];
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// An unseen column for each bin, which is what the pointer finds.
function columns(bins, [bottom, top], about, step = (bin) => bin[0].step) {
  const shapes = bins.rows.map((bin, i) => ({
    left: bins.x[i] - bins.size / 2, right: bins.x[i] + bins.size / 2, bottom, top, step: step(bin), text: `${bins.label[i]}: ${about(i)}`,
  }));
  return { glyph: "quad", shapes, style: { fill_alpha: 0, line_alpha: 0 } };
}

// `parts` are [name, a value for each bin, style], from the bottom up.
function stacked(bins, parts, width, step) {
  const tops = bins.x.map(() => 0);
  const layers = parts.map(([name, values, style]) => ({
    name, sign: HATCH_SIGNS[style.hatch_pattern] ?? "■", glyph: "quad", style,
    shapes: bins.x.map((x, i) => ({ left: x - width / 2, right: x + width / 2, bottom: tops[i], top: (tops[i] += values[i]) })).filter((_, i) => values[i]),
  }));
  const y = [0, 1.08 * Math.max(...tops, 0) || 1];
  const about = (i) => parts.filter(([, values]) => values[i]).map(([name, values]) => `${name} ${brief(values[i])}`).join(", ") || "none";
  return { y, layers: layers.length && bins.x.length ? [...layers, columns(bins, y, about, step)] : [] };
}

const errorsOf = (row) => [row, ...Object.values(row.tags)].map((counts) => counts.errors);

function errorsChart(_, [bins]) {
  const kinds = [...new Set(bins.rows.flat().flatMap(errorsOf).flatMap(Object.keys))];
  const parts = kinds.map((kind) => {
    const style = KINDS.indexOf(KINDS.includes(kind) ? kind : "engine_error");
    return [kind, bins.total((row) => sum(errorsOf(row).map((errors) => errors[kind] ?? 0))), { color: HUES[style], hatch_pattern: HATCHES[style], hatch_color: color("panel"), hatch_scale: 8 }];
  });
  const firstFailing = (bin) => (bin.find((row) => errorsOf(row).flatMap(Object.keys).length) ?? bin[0]).step;
  return { ...stacked(bins, parts, 0.8 * bins.size, firstFailing), whole: true, empty: "No errors" };
}

function heatMap([run], [bins]) {
  const names = byName(run.replicas).map((replica) => replica.name);
  const flags = names.map((name) => run.replicas.findIndex((replica) => replica.name === name));
  const [roomy, tall] = [bins.rows.length <= 120 && bins.size === 1, names.length > 12];
  const [clean, half] = [color("clean"), bins.size * (roomy ? 0.49 : 0.5)];
  const shade = ramp(color("few"), color("many"));
  const cells = [];
  for (const [y, name] of names.entries()) {
    let stretch = null;  // where cells are too narrow to tell apart, clean ones are drawn as one
    for (const [i, bin] of bins.rows.entries()) {
      const cell = worstStep(bin, name, flags[y]);
      const joins = cell && !cell.errors && !roomy;
      if (joins && stretch) stretch.right = bins.x[i] + half;
      else if (cell) {
        cells.push({
          left: bins.x[i] - half, right: bins.x[i] + half, bottom: y + 0.47, top: y - 0.47, share: cell.share, shade: cell.errors ? shade(cell.share) : clean,
          step: joins ? 0 : cell.step, text: `${name}${joins ? "" : `, step ${cell.step}`}: ${cell.errors ? `${cell.errors} of ${cell.of} failed` : "no errors"}`,
        });
      }
      stretch = joins && cells.at(-1);
    }
  }
  const layers = [{ glyph: "quad", shapes: cells, style: { fill_color: { field: "shade" }, line_color: null } }];
  const few = roomy && bins.rows.length * names.length <= 2000;
  const reloads = (few ? bins.rows : []).flatMap(([row]) => names.flatMap((name, y) => (flag(row.reloaded, flags[y]) ? { x: row.step + 0.5, y } : [])));
  layers.push({ name: few ? "reload" : "reload (zoom in)", sign: "•", glyph: "scatter", shapes: reloads, style: { size: 4, color: color("muted") } });
  const [first, last] = [bins.rows[0]?.[0].step, (bins.rows.at(-1)?.at(-1).step ?? 0) + 1];
  for (const [name, sign, marker, kinds, shift] of MARKS) {
    const incidents = run.incidents.filter((i) => kinds.includes(i.kind) && i.step >= first && i.step <= last);
    const shapes = incidents.flatMap((i) => i.replicas.map((replica) => ({ x: i.step + shift, y: names.indexOf(replica) + (tall ? 0 : shift), step: i.step, text: i.text.slice(0, 200) })));
    const size = (tall ? 8 : 10) * (marker === "diamond" ? 1.5 : 1);
    if (shapes.length) layers.push({ name, sign, glyph: "scatter", shapes, style: { marker, size, color: color("ink"), line_color: color("panel") } });
  }
  const every = Math.ceil(names.length / 22);
  const labels = names.map((name, y) => [y, name.length > 12 ? `…${name.slice(-11)}` : name]).filter(([y]) => y % every === 0);
  return {
    layers: bins.rows.length && names.length ? layers : [], labels, y: [names.length - 0.5, -0.5],
    height: Math.min(400, 40 + 38 * Math.max(2, names.length)), empty: "Nothing yet",
  };
}

function ramp(from, to) {
  const [a, b] = [from, to].map((hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  return (share) => `rgb(${a.map((low, i) => Math.round(low + share * (b[i] - low))).join(",")})`;
}

// Each of `series` has a name, its bins and a function of a step's row. They share one scale.
function lines(series, { named, note = () => "", empty = "Not logged" } = {}) {
  const drawn = series.map((one, index) => ({ ...one, index, values: one.bins.mean(one.value) })).filter(({ values }) => values.some((one) => one != null));
  if (!drawn.length) return { layers: [], empty };
  const all = drawn.flatMap(({ values }) => values);
  const [low, high] = [Math.min(0, ...all), Math.max(0, ...all)];
  const y = [1.08 * low, 1.08 * high || -0.08 * low || 1];
  const layers = drawn.flatMap(({ name, index, bins, values }) => {
    const shapes = bins.x.map((x, i) => ({ x, y: values[i] })).filter((point) => point.y != null);
    const [sign, marker, line_dash, hue] = LINES[index];
    const style = { color: hue ?? color("link") };
    return [
      { name: (named || drawn.at(-1).index > 0) && name, sign, glyph: "line", shapes, style: { ...style, line_width: 2, line_dash } },
      { glyph: "scatter", shapes: shapes.length > 60 ? [] : shapes, style: { ...style, size: index ? 8 : 5, marker } },
    ];
  });
  const { bins } = drawn.reduce((longest, one) => (one.bins.x.length > longest.bins.x.length ? one : longest));
  const about = (i) => drawn.filter(({ values }) => values[i] != null).map(({ name, values }) => `${name} ${brief(values[i])}`).join(", ") + note(bins.rows[i]);
  return { y, layers: [...layers, columns(bins, y, about)] };
}

const metric = (name) => (row) => row.metrics[name];
// Several figures of one run, or one figure of several runs.
const figures = (series, options) => (_, [bins]) => lines(Object.entries(series).map(([name, value]) => ({ name, bins, value })), options);
const overlay = (value) => (runs, bins) => lines(runs.map(({ name }, i) => ({ name, bins: bins[i], value })), { named: runs.length > 1 });

// The parts of a step's time, each with its hue. What the trainer has not logged is in "other".
function timeOf(row) {
  const seconds = (name) => row.seconds[name] ?? 0;
  const parts = [
    ["generating", seconds("generate"), 1], ["rewards", row.metrics.scoring_seconds ?? 0, 7], ["training", row.metrics.train_seconds ?? 0, 0],
    ...STAGES.map((name, i) => [name, seconds(name), [3, 4, 2, 5][i]]),
  ];
  return [...parts, ["other", Math.max(0, seconds("step") - sum(parts.map(([, part]) => part))), 6]];
}

function timeChart(_, [bins]) {
  const times = new Map(bins.rows.flat().map((row) => [row, timeOf(row)]));
  const parts = timeOf({ seconds: {}, metrics: {} }).map(([name, , hue], i) => [name, bins.mean((row) => (row.open ? 0 : times.get(row)[i][1])), { color: HUES[hue] }]);
  const width = bins.size * (bins.rows.length > 60 ? 1 : 0.8);
  return { ...stacked(bins, parts.filter(([, values]) => values.some(Boolean)), width), empty: "Nothing yet" };
}

// Times are known only once a step has ended.
const ended = (value) => (row) => (row.open ? null : value(row));
const tokensPerSecond = ended((row) => sum([row, ...Object.values(row.tags)].map((one) => one.tokens)) / (row.seconds.generate || row.seconds.step) || null);
const percent = (share) => (share == null ? null : 100 * share);
const slowest = (bin) => (bin.length === 1 && bin[0].usage ? `, and ${bin[0].usage.slowest} was busy the longest` : "");

function metricNames(runs) {
  const names = new Set();
  for (const run of runs) for (const row of run.steps) for (const name in row.metrics) names.add(name);
  return [...names].sort(naturally);
}

const chosenMetric = (runs) => place().get("metric") ?? ((names) => (names.includes("grad_norm") ? "grad_norm" : names[0] ?? ""))(metricNames(runs));
const anyMetric = ["Any metric", (runs, bins) => overlay(metric(chosenMetric(runs)))(runs, bins)];

const CHARTS = {
  reward: ["Reward", figures({ training: metric("reward_mean"), "held out": metric("eval_reward_mean"), "teacher KL": metric("teacher_kl") })],
  errors: ["Errors per step", errorsChart],
  heat: ["Errors by replica", heatMap],
  kl: ["Train/inference KL", figures({ KL: metric("mismatch_kl") })],
  canary: ["Canary's gap, in % of its limit", figures({ trainer: (row) => percent(row.canary.trainer_gap), pool: (row) => percent(row.canary.peer_gap) }, { named: true, empty: "Not recorded" })],
  time: ["Seconds per step", timeChart],
  idle: ["Idle time of the replicas, in %", figures({ idle: ended((row) => percent(row.usage?.idle)) }, { note: slowest, empty: "Not recorded" })],
  speed: ["Tokens/s while generating", figures({ "tokens/s": tokensPerSecond })],
  metric: anyMetric,
};

const OVERLAYS = {
  reward: ["Reward", overlay(metric("reward_mean"))],
  held: ["Held-out reward", overlay(metric("eval_reward_mean"))],
  kl: ["Train/inference KL", overlay(metric("mismatch_kl"))],
  errors: ["Errors per step", overlay((row) => sum(errorsOf(row).flatMap(Object.values)))],
  time: ["Seconds per step", overlay(ended((row) => row.seconds.step))],
  metric: anyMetric,
};
