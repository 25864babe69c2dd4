// The parts of the page that are text, but for a step's.
"use strict";

const SIGNS = { good: "✓", warning: "!", bad: "✕", empty: "…" };
const INCIDENTS_SHOWN = 100;
const badge = (state, words = state) => el("span", { class: `badge ${state}` }, words);
const sign = (level) => el("span", { class: `sign ${level}`, role: "img", "aria-label": level }, SIGNS[level]);
const stateBadge = ({ ending }) => badge(ending ?? "running", ending === "silent" ? "stopped reporting" : ending ?? "running");
const runAddress = (names, more) => address({ run: only ? null : names, ...more }, new URLSearchParams());

const untold = ({ failure, verdict }) => Boolean(failure) && !verdict.headline.includes(failure);

function errorsInWords({ errors, errors_by_kind: kinds, tagged_errors: others }) {
  return `${count(errors, "error")}${errors ? ` (${kinds})` : ""}${others ? `, and ${number(others)} under other tags` : ""}`;
}

function noticeOf(run) {
  const last = run.reported ? `It was last heard from at ${moment(run.reported)}.` : "It has written nothing.";
  if (run.ending === "silent") return `This run has stopped reporting, and was never closed. ${last}`;
  if (run.ending === "crashed") return `This run crashed at ${moment(run.reported)}${untold(run) ? `: ${run.failure}` : "."}`;
  if (run.ending === "interrupted") return `This run was interrupted at ${moment(run.reported)}.`;
  return !run.ending && report && `This run was still going when the report was taken, at ${moment(report.runs.time)}.`;
}

function verdictView(run, compared) {
  const { level, headline, step, details } = run.verdict;
  const steps = count(run.step_count, "step") + (run.open_step ? " and one open" : "");
  const name = compared ? el("a", { href: runAddress(run.name) }, run.name) : run.name;
  return [
    el("div", { class: "title" }, el("h1", {}, name), stateBadge(run), muted(listed(steps, `version ${run.version}`, count(run.rollouts, "rollout"), errorsInWords(run)))),
    noticeOf(run) && el("p", { class: "notice" }, noticeOf(run)),
    el("div", { class: `verdict ${level}` }, sign(level), el("div", {},
      el("p", { class: "headline" }, headline),
      details.map((detail) => el("p", { class: "detail" }, detail)),
      step && step <= run.steps.length && el("p", { class: "detail" }, stepLink(step, `Open step ${step}`)))),
  ];
}

// All that a pointer does on the charts, for the keyboard.
function navigationView(last) {
  const whole = { type: "number", min: 1, inputmode: "numeric" };
  return [
    last > 0 && stepLink(last, "Latest step"),
    !report && stepLink("all", "Search all steps"),
    form("Open a step", ({ step }) => openStep(step), input("step", "Step", { ...whole, required: true }), el("button", {}, "Open")),
    form("Zoom", visit, input("from", "From", whole), input("to", "to", whole), el("button", {}, "Zoom")),
  ];
}

function configsView({ keys, problems }, names) {
  const rows = Object.entries(keys).map(([key, values]) => [key, ...names.map((name) => values[name])]);
  const differing = rows.filter(([, ...values]) => new Set(values.map(String)).size > 1);
  return [
    problems.map((problem) => el("p", { class: "problem" }, problem)),
    differing.length ? table(["Key", ...names], differing) : !problems.length && el("p", { class: "muted" }, "They are the same."),
  ];
}

function canaryView({ canary, canary_version: version, canary_failure: failure }) {
  if (failure) return `✕ version ${version}: ${failure}`;
  if (!canary) return null;
  const gaps = [[canary.peer_gap, "pool"], [canary.trainer_gap, "trainer"]].filter(([gap]) => gap != null);
  return `✓ version ${version}` + gaps.map(([gap, whose]) => `, ${brief(gap)} from the ${whose}`).join("");
}

function replicasView(run) {
  if (!run.replicas.length) return el("p", { class: "muted" }, "None has started.");
  const heads = ["Replica", run.state === "running" ? "State" : "Last state", "Node", "Profile", "Version", "Errors", "Kernel", "Builds / conversions", "Deferred finalization", "Last canary"];
  return table(heads, byName(run.replicas).map((replica) => {
    const { kernel, restarts } = replica;
    const note = [restarts && `restarted ${restarts}×`, replica.reason].filter(Boolean).join("; ");
    return [
      el("b", {}, replica.name), [badge(replica.state), note && el("div", { class: "muted" }, note)], replica.node, replica.profile, replica.version,
      [number(replica.errors), replica.rollouts != null && el("span", { class: "of" }, ` of ${number(replica.rollouts)}`)],
      kernel && [kernel.method, el("div", { class: "muted" }, kernel.experts)],
      kernel && `${replica.builds} / ${replica.conversions}`,
      kernel?.deferral && [kernel.deferral.on ? "on" : "off", el("div", { class: "muted" }, kernel.deferral.reason)],
      canaryView(replica),
    ];
  }));
}

function incidentsView(incidents, run) {
  if (!incidents.length) return el("p", { class: "muted" }, "None.");
  const step = (i) => (i.step <= run.steps.length ? stepLink(i.step, i.step) : i.step);
  return [
    table(["Step", "Time", "What happened"], incidents.slice(-INCIDENTS_SHOWN).map((i) => [step(i), moment(i.time), i.text])),
    incidents.length > INCIDENTS_SHOWN && el("p", { class: "muted" }, `These are the last ${INCIDENTS_SHOWN} of ${number(incidents.length)} in view. Zoom a chart for others.`),
  ];
}

function listView({ runs, time }, chosen) {
  if (!runs.length) return el("p", { class: "muted" }, "This folder holds no run yet.");
  const compare = el("a", { class: "button" }, "Compare");
  const refresh = () => {
    const fits = chosen.size > 1 && chosen.size <= LINES.length;
    compare.textContent = fits ? `Compare ${chosen.size}` : `Choose 2 to ${LINES.length} to compare`;
    fits ? compare.setAttribute("href", runAddress([...chosen])) : compare.removeAttribute("href");
  };
  const box = ({ name }) => el("input", {
    type: "checkbox", "aria-label": `compare ${name}`, checked: chosen.has(name),
    onchange: ({ target }) => { chosen[target.checked ? "add" : "delete"](name); refresh(); },
  });
  refresh();
  const row = (run) => [
    box(run), el("a", { href: runAddress(run.name) }, run.name), stateBadge(run), brief(run.reward), number(run.step_count), run.reported ? ago(time - run.reported) : null,
    [sign(run.verdict.level), " ", run.verdict.headline, run.errors + run.tagged_errors > 0 && el("div", { class: "muted" }, `In all, ${errorsInWords(run)}.`),
      untold(run) && el("div", { class: "problem" }, run.failure)],
  ];
  return [
    el("div", { class: "title" }, el("h1", {}, "Runs"), el("nav", {}, compare)),
    table(["Compare", "Run", "State", "Reward", "Steps", "Last active", "Verdict"], runs.map(row)),
  ];
}
