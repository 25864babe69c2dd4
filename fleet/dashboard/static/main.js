// Fetches what is new, and keeps the page in step with its address.
"use strict";

const POLL_MS = 2000;
const PATIENCE_MS = 60000;
const report = JSON.parse(document.getElementById("report")?.textContent ?? "null");
const [header, main] = ["header", "main"].map((id) => document.getElementById(id));
const runs = new Map();
const chosen = new Set();
const only = document.body.dataset.only;

async function ask(route, query = {}) {
  if (report) {
    const answer = report[[route, query.name, query.step, query.page].filter((part) => part != null).join(" ")];
    if (!answer) throw new Error("This report does not hold that. Run `fleet dashboard` on the run directory.");
    return answer;
  }
  const response = await fetch(`api/${route}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const answer = await response.json();
  if (!response.ok) throw new Error(typeof answer.detail === "string" ? answer.detail : "This address is not valid.");
  return answer;
}

async function fetchRun(name) {
  const old = runs.get(name) ?? { epoch: "", ended: [], incidents: [] };
  const run = await ask("run", { name, epoch: old.epoch, steps: old.ended.length, incidents: old.incidents.length });
  const grown = !report && run.epoch === old.epoch;
  const [ended, incidents] = grown ? [old.ended.concat(run.steps), old.incidents.concat(run.incidents)] : [run.steps, run.incidents];
  const steps = ended.concat(run.open_step ? { ...run.open_step, open: true } : []);
  runs.set(name, { ...run, ended, steps, incidents, stamp: [run.epoch, ended.length, run.open_step?.time] });
}

function column() {
  const panel = (title, body, kind = "") => el("section", { class: `panel ${kind}` }, title && el("h2", {}, title), body);
  const key = el("span", { class: "key" }, el("i", { class: "clean" }), "none", el("i", { class: "ramp" }), "some to all");
  const chart = (name, kind) => panel([CHARTS[name][0], name === "heat" && key], el("div", { class: "chart", "data-chart": name }), kind);
  return el("div", { class: "run" },
    el("div", { class: "summary" }), chart("errors", "wide"), chart("heat", "wide"), el("section", { class: "panel step", hidden: true }),
    el("div", { class: "grid" }, ["reward", "kl", "speed", "time"].map((name) => chart(name))),
    panel("Replicas", el("div", { class: "replicas scrolls" })), panel("Incidents", el("div", { class: "incidents scrolls" })));
}

async function showStep(node, run, first) {
  const [step, page] = [Number(place().get("step")), Number(place().get("page") ?? 1)];
  const opened = node.place !== `${step} ${page}`;
  node.place = `${step} ${page}`;
  node.hidden = !step;
  if (!step) return;
  const stamp = JSON.stringify(step > run.step_count ? run.stamp : run.epoch);  // only the open step changes
  const reading = node.querySelector("details[open]") && !node.page.problem;
  if (opened || (node.stamp !== stamp && !reading) || node.page.problem) {
    const asking = step > run.steps.length ? { problem: "This step has no rollouts yet." } : ask("rollouts", { name: run.name, step, page });
    node.page = await Promise.resolve(asking).catch((error) => ({ problem: error.message }));
    node.stamp = stamp;
  }
  fill(node, [node.stamp, location.hash, node.page.problem], () => stepView(run, step, node.page));
  if (opened && first) node.scrollIntoView({ block: "start" });
}

function fillMain(data, build) {
  const charts = [...main.querySelectorAll(".chart")];
  fill(main, data, build);
  for (const chart of charts) if (!chart.isConnected) dispose(chart.view);
}

async function showRuns(shown) {
  const last = Math.max(1, ...shown.map((run) => (run.steps.at(-1)?.step ?? 0) + (run.incidents.at(-1)?.step > run.steps.length)));
  const bound = (name, otherwise) => Number(place().get(name) ?? NaN) || otherwise;
  const range = [bound("from", 1) - 0.6, Math.max(bound("to", last), bound("from", 1)) + 0.6];
  fillMain(shown.map((run) => run.name), () => el("div", { class: shown.length > 1 ? "pair" : "" }, shown.map(column)));
  const columns = [...main.querySelectorAll(".run")];
  for (const [index, run] of shown.entries()) {
    const part = (name) => columns[index].querySelector(`.${name}`);
    const inView = run.incidents.filter((incident) => incident.step > range[0] && incident.step < range[1]);
    fill(part("summary"), [run.verdict, run.state, run.stamp, run.version, location.hash], () => verdictView(run));
    fill(part("replicas"), [run.replicas, run.state], () => replicasView(run));
    fill(part("incidents"), [run.epoch, inView.length, run.steps.length, location.hash], () => incidentsView(inView, run));
    await showStep(part("step"), run, index === 0);
  }
  for (const name of Object.keys(CHARTS)) {
    for (const [index, run] of shown.entries()) {
      const node = columns[index].querySelector(`[data-chart=${name}]`);
      const key = JSON.stringify([...shown.flatMap((one) => one.stamp), run.incidents.length, run.replicas.length, range, node.clientWidth, color("ink")]);
      if (node.dataset.drawn === key || node.matches(":active")) continue;  // not in the middle of a drag
      await new Promise((painted) => setTimeout(painted));
      await drawChart(node, run, shown.filter((other) => other !== run), range, CHARTS[name][1]);
      node.dataset.drawn = key;
    }
  }
}

function showList(listed) {
  fillMain(listed.map((run) => ({ ...run, reported: 0 })), () => el("section", { class: "panel listing" }, listView(listed, chosen)));
}

async function refresh() {
  let problem = null;
  try {
    const names = only ? [only] : place().getAll("run").slice(0, 2);
    document.title = [...names, "fleet"].join(" · ");
    await Promise.all(names.map(fetchRun));
    if (names.length) await showRuns(names.map((name) => runs.get(name)));
    else showList((await ask("runs")).runs);
  } catch (error) {
    console.error(error);
    problem = error.name === "Error" ? error.message : "The dashboard does not answer, so this page may be out of date.";
  }
  fill(header, [problem, location.hash], () => [
    el("b", {}, "fleet"), !only && el("a", { href: "#" }, "all runs"),
    place().has("from") && el("a", { href: address({ from: null, to: null }) }, "reset zoom"),
    el("span", { class: problem ? "problem" : "muted hint", role: "status" }, problem ?? (report ? "a saved report" : "drag to zoom, click a step to open it")),
  ]);
}

let turn = Promise.resolve();
const soon = () => (turn = turn.then(refresh));
const poll = () => soon().then(() => report || setTimeout(poll, POLL_MS));
for (const event of ["hashchange", "resize"]) addEventListener(event, soon);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", soon);
poll();
