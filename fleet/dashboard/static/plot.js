// Draws a chart's layers with Bokeh. Zooming and clicking only change the address.
"use strict";

Bokeh.set_log_level("warn");

async function drawChart(node, runs, range, build) {
  const last = Math.max(...runs.map(({ steps }) => steps.at(-1)?.step ?? 1));
  const bins = runs.map(({ steps }) => binned(steps, range, Math.max(60, Math.floor(node.clientWidth / 6)), last));
  const [chart, before] = [build(runs, bins), node.view];
  const holder = el("div", { class: "plot" });
  const named = chart.layers.filter((layer) => layer.name);
  const legend = el("div", { class: "legend" }, named.map(({ name, sign, style }) => el("span", {}, el("b", { style: `color: ${style.color}` }, sign), name)));
  Object.assign(node, { chart, range, view: null });
  if (chart.layers.length) {
    const plot = figure(chart, range, node);
    holder.style.height = `${plot.height}px`;
    node.replaceChildren(legend, holder);
    node.view = await Bokeh.Plotting.show(plot, holder);
    await node.view.ready;
  } else node.replaceChildren(el("p", { class: "muted empty" }, chart.empty));
  dispose(before);
}

// Bokeh keeps every document that it has shown.
function dispose(view) {
  const shown = view?.model.document;
  if (!shown) return;
  shown.clear();
  for (const rest of [...shown.views_manager]) rest.remove();
  Bokeh.documents.splice(Bokeh.documents.indexOf(shown), 1);
}

function figure({ layers, y, labels, whole, height }, range, node) {
  const wide = node.closest(".wide");
  const plot = Bokeh.Plotting.figure({
    width: node.clientWidth, height: height ?? 170, x_range: range, y_range: y, tools: [], toolbar_location: null,
    min_border_left: wide ? 84 : 56, min_border_right: 12, background_fill_color: null, border_fill_color: null, outline_line_color: null,
  });
  const renderers = layers.filter(({ shapes }) => shapes.length).flatMap(({ glyph, shapes, style }) => {
    const keys = Object.keys(shapes[0]);
    const source = new Bokeh.ColumnDataSource({ data: Object.fromEntries(keys.map((key) => [key, shapes.map((shape) => shape[key])])) });
    const places = (glyph === "quad" ? ["left", "right", "bottom", "top"] : ["x", "y"]).map((field) => [field, { field }]);
    const renderer = plot[glyph]({ ...Object.fromEntries(places), source, ...style });
    return keys.includes("step") ? renderer : [];
  });

  for (const axis of [plot.below[0], plot.left[0]]) {
    axis.setv({
      formatter: new Bokeh.NumeralTickFormatter({ format: "0,0.[000000000]" }),
      axis_line_color: null, major_tick_line_color: null, minor_tick_line_color: null, major_tick_out: 0,
      major_label_text_color: color("muted"), major_label_text_font: "system-ui, sans-serif", major_label_text_font_size: "12px",
    });
  }
  for (const grid of plot.center) grid.grid_line_color = labels || !grid.dimension ? null : color("line");
  plot.below[0].ticker.setv({ min_interval: 1, desired_num_ticks: Math.ceil(node.clientWidth / 110) });
  plot.left[0].ticker.setv({ min_interval: whole ? 1 : 0, desired_num_ticks: 4 });
  if (labels) plot.left[0].setv({ ticker: new Bokeh.FixedTicker({ ticks: labels.map(([at]) => at) }), major_label_overrides: new Map(labels.map(([at, text]) => [at, new Bokeh.PlainText({ text })])) });

  const open = (_, { source, geometries }) => {
    const step = source.data.step[source.inspected.indices[0]] || Math.round(geometries.x);
    openStep(step, { view: { canary: "checks", time: "figures", idle: "figures" }[node.dataset.chart] });
  };
  plot.add_tools(
    new Bokeh.HoverTool({ renderers, tooltips: "@text", point_policy: "follow_mouse" }),  // Bokeh escapes it
    new Bokeh.TapTool({ renderers, behavior: "inspect", callback: { execute: open } }),
  );
  if (!matchMedia("(pointer: coarse)").matches) plot.add_tools(new Bokeh.BoxZoomTool({ dimensions: "width" }));  // a finger scrolls
  plot.on_event("rangesupdate", ({ x0, x1 }) => visit({ from: Math.round(x0), to: Math.round(x1) }));
  return plot;
}
