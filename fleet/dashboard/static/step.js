// The panel of one step, or of a search across steps: its rollouts, its checks and its figures.
"use strict";

const FILTERS = ["text", "only", "tag", "replica", "prompt", "rollout", "until"];
const NO_FILTERS = Object.fromEntries([...FILTERS, "sort", "view"].map((name) => [name, null]));
const VIEWS = { Rollouts: null, Checks: "checks", Figures: "figures" };
const SORTS = [["", "failed first, by prompt"], ...["reward", "advantage", "length"].flatMap((by) => [[`-${by}`, `${by}, highest first`], [by, `${by}, lowest first`]])];
const ONLY = [["", "all"], ["failed", "failed"], ["cut_off", "cut off"], ["signal", "groups with signal"], ["no_signal", "groups without signal"]];
const CHECKS = { canary: "finite canary", peers: "canary against its pool", trainer: "canary against the trainer", audit: "kernel audit", reload: "reload proof" };

// Each of the runs that are compared pages by itself.
const pageKey = (column) => (column ? `page${column + 1}` : "page");
const firstPages = () => Object.fromEntries(LINES.map((_, column) => [pageKey(column), null]));
const stepAddress = (step, more) => address({ step, ...firstPages(), rollout: null, until: null, open: null, ...more });
// A step that is already open comes into view, though the address may not change.
const revealStep = () => document.querySelector(".step:not([hidden])")?.scrollIntoView();
const stepLink = (step, words) => el("a", { href: stepAddress(step, NO_FILTERS), onclick: revealStep }, words);

function openStep(step, more) {
  location.hash = stepAddress(step, more);
  revealStep();
}

const tagsOf = (run) => ["train", ...new Set(run.steps.flatMap((row) => Object.keys(row.tags)))];

function queryOf(run, column) {
  const [given, step] = [place(), place().get("step")];
  const search = report ? [] : [...FILTERS, "sort"].map((name) => [name, given.get(name)]);
  return { name: run.name, step: step === "all" ? null : step, page: given.get(pageKey(column)) ?? 1, whole_groups: true, ...Object.fromEntries(search) };
}

function stepHead(run, step, row) {
  const close = el("a", { href: stepAddress(null, NO_FILTERS) }, "close");
  const name = place().getAll("run").length > 1 ? ` of ${run.name}` : "";
  if (step === "all") return el("div", { class: "title" }, el("h2", {}, `${place().has("prompt") ? "One prompt through the steps" : "All steps"}${name}`), el("nav", {}, close));
  const to = (other, words) => el("a", { href: stepAddress(other, { prompt: null }) }, words);
  const tab = ([words, view]) => el("a", { href: stepAddress(step, { view }), "aria-current": String(place().get("view") === view) }, words);
  const incidents = run.incidents.filter((incident) => incident.step === Number(step));
  return [
    el("div", { class: "title" }, el("h2", {}, `Step ${step}${name}`), row && muted(listed(row.open && "not ended", `version ${row.version}`)),
      el("span", { class: "tabs title" }, Object.entries(VIEWS).map(tab)),
      el("nav", {}, step > 1 && to(step - 1, "← previous"), (step < run.steps.length || (run.state === "running" && !report)) && to(Number(step) + 1, "next →"), close)),
    Object.entries(row?.retried ?? {}).map(([kind, times]) => el("p", { class: "detail" }, `${count(times, "attempt")} had to be repeated: ${kind}`)),
    incidents.slice(0, INCIDENTS_SHOWN).map((incident) => el("p", { class: "detail" }, incident.text)),
  ];
}

function searchView(run) {
  const named = (names) => [["", "all"], ...names.map((name) => [name, name])];
  const narrowed = FILTERS.some((name) => place().has(name));
  return form("Search the rollouts", (values) => visit({ ...values, ...firstPages(), rollout: null }),
    input("text", "Text", { type: "search", maxlength: 1000 }), el("button", {}, "Search"),
    select("sort", "Sort", SORTS), select("only", "Show", ONLY), select("tag", "Tag", named(tagsOf(run))),
    select("replica", "Replica", named(byName(run.replicas).map(({ name }) => name))),
    narrowed && el("a", { href: stepAddress(place().get("step"), NO_FILTERS) }, "clear"));
}

function rolloutView(rollout, run) {
  const { first_non_finite: bad, earlier_turns: turns, reward, advantage } = rollout;
  const failure = rollout.error ?? (rollout.reward_error && "reward_error");
  const parts = Object.entries(rollout.parts);
  const earned = listed(advantage != null && `advantage ${advantage > 0 ? "+" : ""}${brief(advantage)}`, parts.length > 1 && parts.map(([name, value]) => `${name} ${brief(value) ?? "–"}`));
  const about = listed(count(rollout.tokens, "token"), turns.length && count(turns.length + 1, "turn"), rollout.finish_reason === "length" ? "cut off" : rollout.finish_reason,
    rollout.versions.length && `version ${rollout.versions.join(", ")}`, rollout.replica ?? "no replica");
  const alone = report ? rollout.id : el("a", { href: runAddress(run.name, { step: rollout.step, rollout: rollout.id }) }, rollout.id);
  return el("article", { class: failure ? "rollout failed" : "rollout" },
    el("p", { class: "earned" }, failure && badge("failed", `✕ ${failure}`), reward != null && el("b", {}, `reward ${brief(reward)} `), muted(earned)),
    el("p", { class: "about muted" }, about, " · ", alone),
    [rollout.error_detail, rollout.reward_error].map((reason) => reason && el("p", { class: "reason" }, reason)),
    turns.map(({ written, given }) => [el("pre", { class: "written" }, written), el("pre", { class: "given" }, given)]),
    el("pre", { class: "completion" }, bad
      ? [bad.before, el("mark", { title: `token ${bad.index} (id ${bad.id}) has logprob ${bad.logprob}` }, bad.token || `id ${bad.id}`), bad.after]
      : rollout.text));
}

function groupView(rollouts, run) {
  const [{ group, prompt, prompt_hash: hash, label, tag, step, id }] = rollouts;
  const [alone, opened] = [place().has("rollout"), place().getAll("open")];
  // It leaves no entry in the history.
  const ontoggle = ({ target }) => alone || history.replaceState(null, "", address({ open: place().getAll("open").filter((one) => one !== id).concat(target.open ? id : []) }));
  const size = rollouts.length < group.size ? `${rollouts.length} of ${count(group.size, "rollout")}` : count(group.size, "rollout");
  const link = (to, words) => !report && el("a", { href: runAddress(run.name, { step: to, prompt: hash, tag }) }, words);
  return el("div", { class: alone ? "group alone" : "group" },
    el("div", { class: "title" }, el("b", {}, listed(String(step) !== place().get("step") && `step ${step}`, label ?? `prompt ${rollouts[0].prompt_index}`)),
      muted(listed(tag !== "train" && `tag ${tag}`, size, group.reward != null && `mean reward ${brief(group.reward)}`)),
      el("nav", {}, rollouts.length < group.size && link(step, "whole group"), link("all", "follow this prompt"))),
    el("details", { open: alone || opened.includes(id), ontoggle },
      el("summary", {}, "Prompt ", el("span", { class: "gist" }, prompt.length > 160 ? `…${prompt.slice(-160)}` : prompt)), el("pre", {}, prompt)),
    group.images.map((src, index) => el("img", { src, alt: `image ${index + 1} of the prompt` })),
    el("div", { class: "samples" }, rollouts.map((rollout) => rolloutView(rollout, run))));
}

function rolloutsView(page, run, column) {
  const groups = [];
  for (const rollout of page.rollouts) rollout.group ? groups.push([rollout]) : groups.at(-1).push(rollout);
  const pager = (to, words) => to >= 1 && to <= page.pages && el("a", { href: address({ [pageKey(column)]: to }) }, words);
  const [first, last] = page.steps;
  const failed = `${number(page.failed)} of ${count(page.total, "rollout")} failed${page.failed ? ` (${page.failed_by_kind})` : ""}`;
  const late = page.failed_late && `the reward of ${count(page.failed_late, "rollout")} from earlier steps failed during this one`;
  const narrowed = !report && FILTERS.some((name) => name !== "until" && place().has(name));
  return [
    el("div", { class: "title counts" },
      muted(listed(!page.step && first && (first < last ? `steps ${first} to ${last}` : `step ${first}`), failed, late, narrowed && `${number(page.matching)} found`)),
      page.earlier && el("a", { href: address({ until: page.earlier, ...firstPages() }) }, "search earlier steps"),
      page.step && narrowed && !place().has("rollout") && el("a", { href: stepAddress("all") }, "search all steps")),
    page.notes.map((note) => el("p", { class: "notice" }, note)),
    groups.map((rollouts) => groupView(rollouts, run)),
    page.pages > 1 && (report
      ? el("p", { class: "muted" }, `A report holds only these first ${page.rollouts.length}.`)
      : el("nav", {}, pager(page.page - 1, "← earlier"), `page ${page.page} of ${page.pages}`, pager(page.page + 1, "more →"))),
  ];
}

function checksView(rows) {
  if (!rows.length) return el("p", { class: "muted" }, "No version was verified in this step.");
  const gap = ([value, limit] = []) => (value == null ? null : `${brief(value)}${limit ? ` of ${brief(limit)}` : ""}`);
  const words = (check) => CHECKS[check] ?? check;
  const outcome = ({ failed, detail, passed }) => (failed ? el("span", { class: "problem" }, `✕ ${failed}: ${detail}`) : `✓ ${passed?.map(words).join(", ") ?? "its release did not record which"}`);
  const heads = ["Version", "Replica", "Checks", "Gap to the trainer", "Gap to its pool"];
  const failedFirst = [...rows].sort((a, b) => !a.failed - !b.failed);
  return el("div", { class: "scrolls", tabindex: 0 }, table(heads, failedFirst.map((row) => [row.version, row.replica, outcome(row), gap(row.trainer_gap), gap(row.peer_gap)])));
}

function figuresView(row) {
  if (!row) return el("p", { class: "muted" }, "This step has no figures yet.");
  const { usage } = row;
  const times = row.open ? [] : [["whole step", row.seconds.step], ...timeOf(row)].filter(([, seconds]) => seconds);
  const chart = (name) => el("a", { href: address({ metric: name, step: null, view: null }), onclick: () => main.querySelector(".metrics").scrollIntoView({ block: "center" }) }, name);
  return [
    usage && el("p", {}, `The replicas were idle for ${brief(100 * usage.idle)}% of the step. The slowest was ${usage.slowest}, `,
      `which was busy for ${brief(usage.slowest_seconds)} s, where the median is ${brief(usage.median_seconds)} s.`),
    el("div", { class: "each" },
      table(["Time", "Seconds"], times.map(([name, seconds]) => [name, brief(seconds)])),
      table(["Metric", "Value"], Object.entries(row.metrics).map(([name, value]) => [chart(name), brief(value) ?? "not finite"]))),
  ];
}
