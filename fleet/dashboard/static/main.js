// Fetches what is new, and keeps the page in step with its address.
"use strict";

const POLL_MS = 2000;
const PATIENCE_MS = 60000;
const SETTLED_AFTER = 16;  // steps
const report = JSON.parse(document.getElementById("report")?.textContent ?? "null");
const [header, main] = ["header", "main"].map((id) => document.getElementById(id));
const runs = new Map();
const chosen = new Set();
const only = document.body.dataset.only;

const inReport = (route, { name, step, page } = {}) => report[route === "configs" ? route : [route, name, step, page].filter(Boolean).join(" ")];

async function ask(route, query = {}) {
  if (report) {
    if (inReport(route, query)) return inReport(route, query);
    throw Object.assign(new Error("This report holds only this step's figures. Run `fleet dashboard` on the run directory."), { missing: true });
  }
  const response = await fetch(`api/${route}?${address(query, new URLSearchParams()).slice(1)}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const answer = await response.json();
  if (!response.ok) {
    const words = typeof answer.detail === "string" ? answer.detail : "This address is not valid.";
    throw Object.assign(new Error(words), { missing: response.status === 404 });
  }
  return answer;
}

const askForNews = ({ name, epoch, ended, incidents }) => ask("run", { name, epoch, steps: ended.length, incidents: incidents.length, quick: !epoch }).catch((error) => {
  throw error.missing ? Object.assign(new Error(`No such run: ${name}`), { noRun: true }) : error;
});

// The server counts what a quick answer leaves out while the charts are drawn.
function askForTheRest(run) {
  if (!run.quick || run.news) return;
  run.news = askForNews(run);
  run.news.then(soon, soon);  // whose fetchRun reports a failure
}

async function fetchRun(name) {
  const old = runs.get(name) ?? { name, epoch: "", ended: [], incidents: [] };
  const news = old.news ?? askForNews(old);
  const run = await news.finally(() => (old.news = null));
  const grown = !report && run.epoch === old.epoch;
  const [ended, incidents] = grown ? [old.ended.concat(run.steps), old.incidents.concat(run.incidents)] : [run.steps, run.incidents];
  const steps = ended.concat(run.open_step ? { ...run.open_step, open: true } : []);
  runs.set(name, { ...run, ended, steps, incidents, quick: !old.epoch && !report, stamp: [run.epoch, ended.length, run.open_step?.time] });
}

function layout(compared, size) {
  const panel = (title, body, kind = "") => el("section", { class: `panel ${kind}` }, el("h2", {}, title), body);
  const key = el("span", { class: "key" }, el("i", { class: "clean" }), "none", el("i", { class: "ramp" }), "some to all");
  const extras = { heat: () => key, metric: () => el("span", { class: "metrics" }) };
  const charts = compared ? OVERLAYS : CHARTS;
  const chart = (name) => panel([charts[name][0], extras[name]?.()], el("div", { class: "chart", "data-chart": name }), name === "heat" ? "wide" : "");
  const each = (make) => el("div", { class: "each" }, Array.from({ length: size }, make));
  const step = () => el("section", { class: "panel step", hidden: true, tabindex: -1 }, ["head", "controls", "body"].map((part) => el("div", { class: part })));
  const names = Object.keys(charts);
  const above = compared ? names.length : 3;
  return el("div", { class: "run" },
    each(() => el("div", { class: "summary" })), el("nav", { class: "navigation" }),
    el("div", { class: "grid" }, names.slice(0, above).map(chart)), each(step),
    compared ? panel("How the configs differ", el("div", { class: "configs scrolls" })) : [
      el("div", { class: "grid" }, names.slice(above).map(chart)),
      panel("Replicas", el("div", { class: "replicas scrolls" })), panel("Incidents", el("div", { class: "incidents scrolls" }))]);
}

async function showStep(node, run, column) {
  const [step, view] = [place().get("step"), place().get("view")];
  const part = (name) => node.querySelector(`.${name}`);
  const query = queryOf(run, column);
  const asked = JSON.stringify([step, view, query]);
  const moved = node.asked !== asked;
  Object.assign(node, { asked, hidden: !step });
  if (!step) return;
  const row = run.steps.find((one) => one.step === Number(step));
  fill(part("head"), [location.hash, run.steps.length, row?.open, run.incidents.length, run.state], () => stepHead(run, step, row));
  fill(part("controls"), [asked, tagsOf(run)], () => !view && !report && searchView(run));
  if (moved) {
    if (!column && !node.querySelector("form:focus-within")) node.scrollIntoView();
    if (!column && !node.contains(document.activeElement)) node.focus({ preventScroll: true });
    node.ariaBusy = true;
  }
  // Rewards and checks may be added to a step for a while after it has ended. A search for text
  // costs too much to repeat whenever the step in progress is saved.
  const stamp = JSON.stringify(step > run.step_count - SETTLED_AFTER ? run.stamp.slice(0, query.text ? 2 : 3) : run.epoch);
  if (moved || node.answer.problem || (node.stamp !== stamp && getSelection().isCollapsed)) {
    const asking = () => {
      if (view === "figures") return {};
      if (view === "checks") return ask("checks", { name: run.name, step });
      return step > run.steps.length ? { problem: "This step has no rollouts yet." } : ask("rollouts", query);
    };
    node.answer = await Promise.resolve(asking()).catch((error) => ({ problem: error.message }));
    node.stamp = stamp;
  }
  fill(part("body"), [node.answer, location.hash, view === "figures" && row], () => {
    if (node.answer.problem) return el("p", { class: "muted" }, node.answer.problem);
    return view === "figures" ? figuresView(row) : view === "checks" ? checksView(node.answer) : rolloutsView(node.answer, run, column);
  });
  node.ariaBusy = false;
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
  const [names, stamps, compared] = [shown.map((run) => run.name), shown.map((run) => run.stamp), shown.length > 1];
  fillMain(names, () => layout(compared, shown.length));
  const part = (name, index = 0) => main.querySelectorAll(`.${name}`)[index];
  const latest = Math.max(...shown.map((run) => run.steps.findLast((row) => row.rollouts)?.step ?? run.steps.length));
  for (const [index, run] of shown.entries()) {
    fill(part("summary", index), [run.verdict, run.ending, run.stamp, run.version, location.hash], () => verdictView(run, compared));
  }
  if (!part("navigation").querySelector("input:focus")) fill(part("navigation"), [latest, location.hash], () => navigationView(latest));
  const metrics = metricNames(shown);
  fill(part("metrics"), [metrics, place().get("metric")], () => form("Chart a metric", visit, select("metric", "Metric", metrics.map((name) => [name, name]), chosenMetric(shown))));
  if (compared) {
    const epochs = JSON.stringify(shown.map((run) => [run.epoch, run.incidents.length]));  // a resume is an incident
    if (part("configs").shown !== JSON.stringify(epochs)) {
      const configs = await ask("configs", { name: names });
      fill(part("configs"), epochs, () => configsView(configs, names));
    }
  }
  await Promise.all(shown.map((run, index) => showStep(part("step", index), run, index)));
  if (!compared) askForTheRest(shown[0]);
  for (const [name, [, build]] of Object.entries(compared ? OVERLAYS : CHARTS)) {
    const node = main.querySelector(`[data-chart=${name}]`);
    const sizes = shown.map((run) => [run.incidents.length, run.replicas.length]);
    const key = JSON.stringify([...stamps.flat(), sizes, range, node.clientWidth, color("ink"), name === "metric" && chosenMetric(shown)]);
    if (node.dataset.drawn === key || node.matches(":active")) continue;  // not in the middle of a drag
    await new Promise((painted) => setTimeout(painted));
    if (waiting) return;  // the address has changed, and that comes first
    const [step, height] = [part("step"), node.offsetHeight];
    const top = step.getBoundingClientRect().top;
    await drawChart(node, shown, range, build);
    if (!step.hidden && scrollY && node.offsetHeight !== height) scrollBy(0, step.getBoundingClientRect().top - top);
    node.dataset.drawn = key;
  }
  if (compared) return;
  const [run] = shown;
  const inView = run.incidents.filter((incident) => incident.step > range[0] && incident.step < range[1]);
  fill(part("replicas"), [run.replicas, run.state], () => replicasView(run));
  fill(part("incidents"), [run.epoch, inView.length, run.steps.length, location.hash], () => incidentsView(inView, run));
}

function showList(listing) {
  const rows = listing.runs.map((run) => ({ ...run, reported: ago(listing.time - run.reported) }));
  fillMain(rows, () => el("section", { class: "panel listing" }, listView(listing, chosen)));
}

async function refresh() {
  let problem = null;
  waiting = false;
  try {
    const named = [...new Set(place().getAll("run"))].slice(0, LINES.length);
    const names = only && !named.length ? [only] : named;
    document.title = [...names, "fleet"].join(" · ");
    await Promise.all(names.map(fetchRun));
    if (names.length) await showRuns(names.map((name) => runs.get(name)));
    else showList(await ask("runs"));
  } catch (error) {
    if (error.noRun) fillMain(error.message, () => el("section", { class: "panel" }, el("h1", {}, error.message)));
    else console.error(error);
    problem = error.noRun ? null : error.name === "Error" ? error.message : "The dashboard does not answer, so this page may be out of date.";
  }
  fill(header, [problem, location.hash], () => [
    el("b", {}, "fleet"), (!only || place().has("run")) && el("a", { href: "#" }, only || "all runs"),
    (place().has("from") || place().has("to")) && el("a", { href: address({ from: null, to: null }) }, "reset zoom"),
    el("span", { class: problem ? "problem" : report ? "muted" : "muted hint", role: "status" }, problem ?? (report ? `a report taken at ${moment(report.runs.time)}` : "drag to zoom, click a step to open it")),
  ]);
}

let turn = Promise.resolve();
let waiting = false;

function soon() {
  if (!waiting) turn = turn.then(refresh);
  waiting = true;
  return turn;
}

const poll = () => soon().then(() => report || setTimeout(poll, POLL_MS));
for (const event of ["hashchange", "resize"]) addEventListener(event, soon);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", soon);
poll();
