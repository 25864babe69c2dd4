// A long run has more steps than a chart has pixels, so the steps in view are gathered into bins.
"use strict";

// Runs that are given the same `last` step get bins of the same steps.
function binned(steps, [from, to], most, last) {
  const visible = steps.filter((row) => row.step >= from - 1 && row.step <= to + 1);
  const first = visible[0]?.step ?? 1;
  const size = Math.max(1, Math.ceil((Math.min(last, Math.floor(to + 1)) - first + 1) / most));
  const bins = [];
  for (const row of visible) (bins[Math.floor((row.step - first) / size)] ??= []).push(row);
  const rows = bins.filter(Boolean);
  const start = (bin) => first + Math.floor((bin[0].step - first) / size) * size;
  return {
    size,
    rows,
    x: rows.map((bin) => start(bin) + (size - 1) / 2),
    label: rows.map((bin) => (bin.length > 1 ? `steps ${bin[0].step}–${bin.at(-1).step}` : `step ${bin[0].step}`)),
    total: (value) => rows.map((bin) => sum(bin.map(value))),
    mean: (value) =>
      rows.map((bin) => {
        const values = bin.map(value).filter(Number.isFinite);
        return values.length ? sum(values) / values.length : null;
      }),
  };
}

const flag = (flags, index) => (typeof flags === "number" ? index < flags : flags[index] === "1");

// A replica's worst step in a bin, so that zooming out hides no error. null if it served nothing.
function worstStep(bin, name, index) {
  let worst = null;
  for (const row of bin) {
    const failed = row.failed[name];
    if (failed) {
      const errors = sum(Object.values(failed.errors));
      if (!worst || errors / failed.rollouts > worst.share) worst = { share: errors / failed.rollouts, errors, of: failed.rollouts, step: row.step };
    } else if (!worst && flag(row.served, index)) worst = { share: 0, step: row.step };
  }
  return worst;
}
