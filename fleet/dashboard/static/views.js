// The parts of the page that are text.
"use strict";

const SIGNS = { good: "✓", warning: "!", bad: "✕", empty: "…" };
const STATES = { running: "running", finished: "finished", silent: "stopped reporting" };
const INCIDENTS_SHOWN = 100;
const badge = (state, words = state) => el("span", { class: `badge ${state}` }, words);
const sign = (level) => el("span", { class: `sign ${level}`, role: "img", "aria-label": level }, SIGNS[level]);
const stepLink = (step, ...words) => el("a", { href: address({ step, page: null }) }, words);

function verdictView(run) {
  const { level, headline, step, details } = run.verdict;
  const steps = `${number(run.step_count)} steps${run.open_step ? " and one open" : ""}`;
  const errors = `${number(run.errors)} errors${run.tagged_errors ? ` · ${number(run.tagged_errors)} under other tags` : ""}`;
  const totals = `${steps} · version ${run.version} · ${number(run.rollouts)} rollouts · ${errors}`;
  return [
    el("div", { class: "title" }, el("h1", {}, run.name), badge(run.state, STATES[run.state]), el("span", { class: "muted" }, totals)),
    run.state === "silent" && el("p", { class: "notice" }, "This run has stopped reporting, and was never closed. ",
      run.reported ? `It was last heard from at ${moment(run.reported)}.` : "It has written nothing."),
    el("div", { class: `verdict ${level}` }, sign(level), el("div", {},
      el("p", { class: "headline" }, headline),
      details.map((detail) => el("p", { class: "detail" }, detail)),
      step && step <= run.steps.length && el("p", { class: "detail" }, stepLink(step, `Open step ${step}`)))),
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
      `${number(replica.errors)} of ${number(replica.rollouts)}`,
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

function rolloutView(rollout) {
  const bad = rollout.first_non_finite;
  const about = [
    rollout.replica ?? "no replica", `prompt ${rollout.prompt_index}, sample ${rollout.sample_index}`, rollout.tag !== "train" && `tag ${rollout.tag}`,
    rollout.versions.length && `version ${rollout.versions.join(", ")}`, `${number(rollout.tokens)} tokens`, rollout.finish_reason,
  ];
  return el("article", { class: rollout.error ? "rollout failed" : "rollout" },
    el("p", {}, rollout.error && badge("failed", `✕ ${rollout.error}`), el("span", { class: "muted" }, about.filter(Boolean).join(" · "))),
    rollout.error_detail && el("p", {}, rollout.error_detail),
    el("details", {}, el("summary", {}, "Prompt"), el("pre", {}, rollout.prompt)),
    el("pre", { class: "completion" }, bad
      ? [bad.before, el("mark", { title: `token ${bad.index} (id ${bad.id}) has logprob ${bad.logprob}` }, bad.token || `id ${bad.id}`), bad.after]
      : rollout.text));
}

function stepView(run, step, page) {
  const row = run.steps.find((one) => one.step === step);
  const pager = (to, words) => to >= 1 && to <= page.pages && el("a", { href: address({ page: to }) }, words);
  const incidents = run.incidents.filter((incident) => incident.step === step);
  return [
    el("div", { class: "title" }, el("h2", {}, `Step ${step}`),
      row && el("span", { class: "muted" }, row.open && "not ended · ", `version ${row.version}`, page.rollouts && ` · ${number(page.failed)} of ${number(page.total)} rollouts failed`),
      el("nav", {}, step > 1 && stepLink(step - 1, "← previous"), (step < run.steps.length || run.state === "running") && stepLink(step + 1, "next →"),
        el("a", { href: address({ step: null, page: null }) }, "close"))),
    Object.entries(row?.retried ?? {}).map(([kind, count]) => el("p", { class: "detail" }, `${number(count)} attempts were tried again: ${kind}`)),
    incidents.slice(0, INCIDENTS_SHOWN).map((incident) => el("p", { class: "detail" }, incident.text)),
    page.rollouts ? page.rollouts.map(rolloutView) : el("p", { class: "muted" }, page.problem),
    page.pages > 1 && el("nav", {}, pager(page.page - 1, "← earlier"), `page ${page.page} of ${page.pages}`, pager(page.page + 1, "more →")),
  ];
}

function listView(runs, chosen) {
  if (!runs.length) return el("p", { class: "muted" }, "This folder holds no run yet.");
  const to = (names) => address({ run: names }, new URLSearchParams());
  const compare = el("a", { class: "button" }, "Compare two");
  const refresh = () => (chosen.size === 2 ? compare.setAttribute("href", to([...chosen])) : compare.removeAttribute("href"));
  const box = ({ name }) => el("input", {
    type: "checkbox", "aria-label": `compare ${name}`, checked: chosen.has(name),
    onchange: ({ target }) => { chosen[target.checked ? "add" : "delete"](name); refresh(); },
  });
  refresh();
  return [el("div", { class: "title" }, el("h1", {}, "Runs"), el("nav", {}, compare)), table(["Compare", "Run", "State", "Steps", "Verdict"],
    runs.map((run) => [box(run), el("a", { href: to(run.name) }, run.name), badge(run.state, STATES[run.state]), number(run.step_count), [sign(run.verdict.level), " ", run.verdict.headline]]))];
}
