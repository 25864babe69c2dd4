// Each chart is a function from a run and its bins to Plotly's traces and layout.
// The colours are Okabe and Ito's, and whatever they tell apart also differs in shape or lightness.
"use strict";

const HUES = ["#D55E00", "#0072B2", "#E69F00", "#56B4E9", "#CC79A7", "#009E73", "#999999"];
const KINDS = ["non_finite", "replica_lost", "timeout", "prompt_too_long", "wrong_version", "invalid_prompt", "engine_error"];
const HATCHES = ["", "/", ".", "x", "\\", "-", "+"];
const MARKS = [
  ["quarantine", "diamond", ["replica_quarantined"], -0.25],
  ["restart", "x", ["replica_restarting", "replica_failed"], 0],
  ["rollback", "triangle-left", ["rolled_back"], 0.25],
];
const STAGES = ["stage", "drain", "load", "verify"];
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function errorsChart(run, bins) {
  const kinds = [...new Set(bins.rows.flat().flatMap((row) => Object.keys(row.errors)))];
  const traces = kinds.map((kind) => {
    const counts = bins.total((row) => row.errors[kind] ?? 0);
    const some = (_, i) => counts[i] > 0;
    const style = KINDS.includes(kind) ? KINDS.indexOf(kind) : KINDS.length - 1;
    return {
      type: "bar", name: plain(kind), x: bins.x.filter(some), y: counts.filter(some), width: 0.8 * bins.size,
      customdata: bins.rows.filter(some).map((bin) => bin.find((row) => row.errors[kind]).step),
      hovertext: bins.label.filter(some), hovertemplate: "%{hovertext}: %{y}",
      marker: { color: HUES[style], pattern: { shape: HATCHES[style], fillmode: "overlay" } },
    };
  });
  const most = Math.max(0, ...bins.total((row) => sum(Object.values(row.errors))));
  return [traces, { barmode: "stack", showlegend: true, yaxis: { dtick: most < 6 ? 1 : undefined }, empty: "No errors" }];
}

function heatMap(run, bins) {
  const names = byName(run.replicas).map((replica) => replica.name);
  const flags = names.map((name) => run.replicas.findIndex((replica) => replica.name === name));
  const cells = names.map((name, y) => bins.rows.map((bin) => worstStep(bin, name, flags[y])));
  const labels = names.map(plain);
  const each = (value) => cells.map((row, index) => row.map((cell) => (cell ? value(cell, index) : null)));
  const roomy = bins.rows.length <= 120 && bins.size === 1;
  const tall = names.length > 12;
  const traces = [{
    type: "heatmap", x: bins.x, y: names.map((_, index) => index), zmin: 0, zmax: 1, xgap: roomy ? 1 : 0, ygap: 1,
    z: each((cell) => cell.share), customdata: each((cell) => cell.step), hoverongaps: false, showscale: false,
    text: each((cell, i) => `${labels[i]}, step ${cell.step}: ${cell.errors ? `${cell.errors} of ${cell.of} failed` : "no errors"}`),
    hovertemplate: "%{text}<extra></extra>",
    colorscale: [[0, color("clean")], [1e-9, color("few")], [1, color("many")]],
  }];
  const mark = (name, points, marker) => points.length && traces.push({
    type: "scatter", mode: "markers", name, marker, x: points.map((p) => p.x), y: points.map((p) => p.y),
    customdata: points.map((p) => p.step), text: points.map((p) => plain(p.text.slice(0, 90))), hovertemplate: "%{text}<extra></extra>",
  });
  if (roomy && bins.rows.length * names.length <= 2000) {
    const reloads = bins.rows.flatMap(([row]) => names.flatMap((name, y) =>
      row.reloaded[flags[y]] === "1" ? [{ x: row.step + 0.5, y, step: row.step, text: `${name} was reloaded in step ${row.step}` }] : []));
    mark("reload", reloads, { symbol: "circle", size: 4, color: color("muted") });
  } else traces.push({ type: "scatter", mode: "markers", name: "reload (zoom in)", x: [null], y: [null], marker: { size: 4, color: color("muted") } });
  const [first, last] = [bins.rows[0]?.[0].step, (bins.rows.at(-1)?.at(-1).step ?? 0) + 1];
  for (const [name, symbol, kinds, shift] of MARKS) {
    const incidents = run.incidents.filter((i) => kinds.includes(i.kind) && i.step >= first && i.step <= last);
    const points = incidents.flatMap((i) => i.replicas.map((replica) => ({ x: i.step + shift, y: names.indexOf(replica) + (tall ? 0 : shift), step: i.step, text: i.text })));
    mark(name, points, { symbol, size: tall ? 8 : 10, color: color("ink"), line: { width: 1, color: color("panel") } });
  }
  const every = Math.ceil(names.length / 22);
  const ticks = names.map((_, index) => index).filter((index) => index % every === 0);
  const label = (name) => plain(name.length > 12 ? `…${name.slice(-11)}` : name);
  return [bins.rows.length && names.length ? traces : [], {
    height: Math.min(420, 74 + 38 * Math.max(2, names.length)), showlegend: true, empty: "Nothing yet",
    yaxis: { range: [names.length - 0.5, -0.5], tickvals: ticks, ticktext: ticks.map((i) => label(names[i])), showgrid: false, zeroline: false },
    xaxis: { showgrid: false },
  }];
}

const lineChart = (value) => (run, bins, beside) => {
  const y = bins.mean(value);
  const all = [bins, ...beside].flatMap((some) => some.mean(value));  // runs side by side share a scale
  const [low, high] = [Math.min(0, ...all), Math.max(0, ...all)];
  const trace = {
    type: "scatter", mode: y.length > 60 ? "lines" : "lines+markers", x: bins.x, y, connectgaps: true,
    customdata: bins.rows.map((bin) => bin[0].step), text: bins.label, hovertemplate: "%{text}: %{y:.4~g}<extra></extra>",
    line: { color: color("link"), width: 2 }, marker: { size: 5 },
  };
  return [y.some((one) => one != null) ? [trace] : [], { empty: "Not logged", yaxis: { range: [1.08 * low, 1.08 * high || -0.08 * low || 1] } }];
};

function timeChart(run, bins) {
  const part = (name) => (row) => row.seconds[name] ?? 0;
  const known = ["generate", ...STAGES];
  const rest = (row) => Math.max(0, part("step")(row) - sum(known.map((name) => part(name)(row))));
  const parts = [["generate", part("generate"), 1], ["trainer", rest, 6], ...STAGES.map((name, i) => [name, part(name), [3, 4, 2, 5][i]])];
  const traces = parts.map(([name, value, style]) => ({
    name, x: bins.x, y: bins.mean(value), customdata: bins.rows.map((bin) => bin[0].step), hovertemplate: "%{y:.3~g} s",
    ...(bins.rows.length > 60
      ? { type: "scatter", stackgroup: "time", line: { width: 0, color: HUES[style] }, fillcolor: HUES[style] }
      : { type: "bar", marker: { color: HUES[style], line: { width: 0.5, color: color("panel") } } }),
  }));
  return [bins.rows.length ? traces : [], { barmode: "stack", showlegend: true, hovermode: "x unified", empty: "Nothing yet" }];
}

const CHARTS = {
  errors: ["Errors per step", errorsChart],
  heat: ["Errors by replica", heatMap],
  reward: ["Reward", lineChart((row) => row.metrics.reward_mean)],
  kl: ["Train/inference KL", lineChart((row) => row.metrics.mismatch_kl)],
  speed: ["Tokens/s while generating", lineChart((row) => sum([row, ...Object.values(row.tags)].map((one) => one.tokens)) / (row.seconds.generate || row.seconds.step) || null)],
  time: ["Seconds per step", timeChart],
};

async function drawChart(node, run, others, range, build) {
  const wide = node.closest(".wide");
  const [bins, ...beside] = [run, ...others].map(({ steps }) => binned(steps, range, Math.max(60, Math.floor(node.clientWidth / 6))));
  const [traces, { empty, xaxis, yaxis, ...own }] = build(run, bins, beside);
  const axis = { gridcolor: color("line"), zerolinecolor: color("line"), linecolor: color("line") };
  const least = (range[1] - range[0]) / (node.clientWidth / 60);
  const dtick = Math.max(1, [1, 2, 5, 10].map((one) => one * 10 ** Math.floor(Math.log10(least))).find((one) => one >= least));
  const fresh = !node.data;
  await Plotly.react(node, traces, {
    height: traces.length ? (wide ? 170 : 210) : 90, margin: { l: wide ? 80 : 56, r: 12, t: 26, b: 26 }, dragmode: "zoom", showlegend: false,
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", font: { color: color("muted"), size: 12, family: "system-ui, sans-serif" },
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: color("panel"), font: { color: color("ink") }, bordercolor: color("line") },
    xaxis: { ...axis, range: [...range], tickformat: ",d", tick0: 0, dtick, ticks: "", visible: traces.length > 0, ...xaxis },
    yaxis: { ...axis, fixedrange: true, ticks: "", ticklabelstandoff: 6, visible: traces.length > 0, ...yaxis },
    annotations: traces.length ? [] : [{ text: empty, showarrow: false, xref: "paper", yref: "paper", x: 0.5, y: 0.5 }],
    width: node.clientWidth, ...own,
  }, { displayModeBar: false, doubleClick: "autosize", showTips: false });
  if (!fresh) return;
  node.on("plotly_click", ({ points: [point] }) => (location.hash = address({ step: point.customdata, page: null })));
  node.on("plotly_relayout", (change) => {
    const [from, to] = [0, 1].map((end) => change[`xaxis.range[${end}]`]);
    if (change["xaxis.autorange"]) location.hash = address({ from: null, to: null });
    else if (from != null && to != null) location.hash = address({ from: Math.round(from), to: Math.round(to) });
  });
}
