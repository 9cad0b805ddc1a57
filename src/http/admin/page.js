// Draws the page from the JSON routes beside it. Every name is set as text, and never as markup.

/**
 * @typedef {{host: ?string, pid: ?number, label: string, request_id: ?string, held_ms: ?number, waited_ms: ?number}} Party
 * @typedef {{name: string, kind: string, ttl_ms: number, holders: string[], held_by: Party[], holding: number, waiters: Party[],
 *   waiting: number, limit: ?number}} Activity
 * @typedef {Party & {holds: string, waits_for: string}} Member
 * @typedef {{host: string, pid: number, version: string, reason: ?string, warning: ?string, held: number, waiting: number}} Process
 * @typedef {{name: string, kind: string, waited_ms: number[]}} HotName
 * @typedef {{name: string, period_ms: ?number, last_tick: ?number, failure: ?[number, string], processes: number, lock: Activity}} Job
 * @typedef {{processes: Process[], silent: number, locks: Activity[], is_cut_short: boolean, hot: HotName[],
 *   interval_ms: number, deadlocks: Member[][], jobs: Job[]}} Fleet
 * @typedef {Node | string | null | false} Child
 */

/**
 * @template Row
 * @typedef {{title: string, cell: (row: Row) => Child, isNumber?: boolean}} Column
 */

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const SLOW_MS = 1000;
const LOCK_KINDS = ["plain", "read", "write"];
const BASE = location.origin + location.pathname.replace(/\/+$/, "");

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const search = /** @type {HTMLInputElement} */ (byId("search"));
const dialog = /** @type {HTMLDialogElement} */ (byId("confirm"));
let isPaused = false;
/** Counts refreshes, so that a slow answer does not replace a newer one. */
let round = 0;
let timer = 0;

// Building blocks

/**
 * @param {string} tag a tag's name, and then any classes after dots
 * @param {Child[]} children
 */
function element(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name);
  made.classList.add(...classes);
  made.append(...children.filter((child) => child !== null && child !== false));
  return made;
}

/** @param {?number | undefined} millis */
function duration(millis) {
  if (millis === null || millis === undefined) return "–";
  if (millis < 1000) return `${millis} ms`;
  if (millis < 120_000) return `${(millis / 1000).toFixed(1)} s`;
  if (millis < 7_200_000) return `${Math.round(millis / 60_000)} min`;
  return `${Math.round(millis / 3_600_000)} h`;
}

/** @param {number} unixMillis */
const ago = (unixMillis) => `${duration(Math.max(0, Date.now() - unixMillis))} ago`;

/** @param {number[]} numbers */
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/**
 * @param {number} number
 * @param {string} one
 * @param {string} many
 */
const counted = (number, one, many) => `${number} ${number === 1 ? one : many}`;

/**
 * @template Row
 * @param {Row[]} rows
 * @param {string} ifEmpty
 * @param {Column<Row>[]} columns
 */
function table(rows, ifEmpty, columns) {
  if (rows.length === 0) return element("p.faint", ifEmpty);
  const head = columns.map((column) => element(column.isNumber ? "th.number" : "th", column.title));
  const body = rows.map((row) => element("tr", ...columns.map((column) => {
    const cell = element(column.isNumber ? "td.number" : "td", element("div", column.cell(row)));
    cell.dataset.label = column.title;
    return cell;
  })));
  return element("table", element("thead", element("tr", ...head)), element("tbody", ...body));
}

/**
 * @param {string} id
 * @param {string} tag
 * @param {Child} title
 * @param {Child[]} children
 */
function section(id, tag, title, ...children) {
  return Object.assign(element(tag, element("h2", title), ...children), { id });
}

/**
 * @param {string} name
 * @param {string} [kind]
 */
function nameLink(name, kind) {
  // A request's name is a long hash.
  const text = kind === "request" ? `${name.slice(0, 12)}…` : name;
  const link = Object.assign(element("a.name", text), { href: `#name=${encodeURIComponent(name)}` });
  const isTagged = kind !== undefined && kind !== "plain" && kind !== "lock";
  return element("span", link, isTagged && element("span.tag", kind));
}

/** @param {{host: ?string, pid: ?number}} process */
const place = (process) => (process.host === null ? "–" : `${process.host} · pid ${process.pid}`);

/** @param {Party} party */
function who(party) {
  if (party.host === null) return element("span.warn", party.label);
  const request = party.request_id === null ? "" : ` · request ${party.request_id}`;
  return element("span", party.label, element("span.faint", ` on ${place(party)}${request}`));
}

/** @param {Activity} lock */
function holders(lock) {
  if (lock.held_by.length === 0) return element("span.faint", "nobody");
  return element("span", who(lock.held_by[0]), lock.holding > 1 && element("span.tag", `${lock.holding - 1} more`));
}

/** @param {Activity} lock */
const kindOf = (lock) => (lock.limit === null ? lock.kind : `${lock.holding} of ${lock.limit} permits`);

/**
 * @param {number[]} values
 * @param {number} intervalMs
 */
function chart(values, intervalMs) {
  /**
   * @param {string} tag
   * @param {Record<string, string | number>} attributes
   */
  const shape = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
    return made;
  };
  const most = Math.max(1, ...values);
  const label = `Time spent waiting in each ${duration(intervalMs)}. The most was ${duration(most)}.`;
  const svg = shape("svg", { viewBox: `0 0 ${values.length * 6} 22`, role: "img", "aria-label": label });
  svg.append(Object.assign(shape("title", {}), { textContent: label }));
  values.forEach((value, index) => {
    const height = Math.max(value === 0 ? 1 : 2, Math.round((22 * value) / most));
    svg.append(shape("rect", { x: index * 6, y: 22 - height, width: 5, height, class: value === 0 ? "base" : "" }));
  });
  return svg;
}

// The sections

/** @param {Fleet} fleet */
function totals(fleet) {
  /** @type {[number, string][]} */
  const figures = [
    [sum(fleet.processes.map((process) => process.held)), "held by these processes"],
    [sum(fleet.processes.map((process) => process.waiting)), "waiting"],
    [fleet.processes.length, fleet.processes.length === 1 ? "process" : "processes"],
  ];
  return element("div.totals", ...figures.map(([number, what]) =>
    element("span", element("strong", number.toLocaleString("en")), ` ${what}`)));
}

/** @param {Member[][]} cycles */
function deadlocks(cycles) {
  /** @param {Member} member */
  const line = (member) => element("li", who(member), " holds ", nameLink(member.holds),
    ` and has waited ${duration(member.waited_ms)} for `, nameLink(member.waits_for));
  return cycles.length > 0 && section("deadlocks", "section.wide.deadlock", counted(cycles.length, "deadlock", "deadlocks"),
    ...cycles.map((cycle) => element("ol", ...cycle.map(line))),
    element("p", "A deadlock ends when one of its waits runs out. To prevent it, take its locks in one call, with lock_all or LockLayer::and."));
}

/** @param {Fleet} fleet */
function locks(fleet) {
  /** @param {Activity} lock */
  const longestWait = (lock) => {
    const waited = lock.waiters[0]?.waited_ms ?? null;
    return element(waited !== null && waited >= SLOW_MS ? "strong.warn" : "span", duration(waited));
  };
  let ifEmpty = search.value.trim() === "" ? "Nothing is held." : "No name in use matches the search.";
  if (fleet.processes[0].reason !== null) ifEmpty = "This process has none, and cannot ask the others.";
  return section("locks", "section.wide", "Held and awaited now",
    table(fleet.locks, ifEmpty, [
      { title: "Name", cell: (lock) => nameLink(lock.name, kindOf(lock)) },
      { title: "Held by", cell: holders },
      { title: "Held for", cell: (lock) => duration(lock.held_by[0]?.held_ms), isNumber: true },
      { title: "Waiting", cell: (lock) => String(lock.waiting), isNumber: true },
      { title: "Longest wait", cell: longestWait, isNumber: true },
    ]),
    fleet.is_cut_short && element("p.faint", "These are the longest waits and holds. Search to find other names."));
}

/** @param {Fleet} fleet */
function hottest(fleet) {
  return section("hot", "section", "Hottest names in the last two minutes",
    table(fleet.hot, "There are no recent waits to show.", [
      { title: "Name", cell: (hot) => nameLink(hot.name, hot.kind) },
      { title: "Waits", cell: (hot) => chart(hot.waited_ms, fleet.interval_ms) },
      { title: "Time waited", cell: (hot) => duration(sum(hot.waited_ms)), isNumber: true },
    ]));
}

/** @param {Job} job */
function jobState(job) {
  const holder = job.lock.held_by[0];
  const isLeader = job.period_ms === null;
  let state = isLeader ? "no leader is known" : "no tick has run yet";
  if (holder !== undefined && holder.host === null) state = holder.label;
  else if (holder !== undefined) state = `${isLeader ? "led by" : "running on"} ${place(holder)} for ${duration(holder.held_ms)}`;
  else if (job.last_tick !== null) state = `last tick ${ago(job.last_tick)}`;
  return element("span", state, job.failure !== null && element("p.bad", `Failed ${ago(job.failure[0])}: ${job.failure[1]}`));
}

/** @param {Job[]} list */
function jobs(list) {
  return section("jobs", "section", "Jobs and leaders",
    table(list, "There are none.", [
      { title: "Name", cell: (job) => nameLink(job.name, job.period_ms === null ? "leader" : `every ${duration(job.period_ms)}`) },
      { title: "State", cell: jobState },
      { title: "Processes", cell: (job) => String(job.processes), isNumber: true },
    ]));
}

/** @param {Process[]} list */
function processes(list) {
  /** @param {Process} process */
  const state = (process) => {
    if (process.reason !== null) return element("span.bad", process.reason);
    return process.warning === null ? element("span.good", "ready") : element("span.warn", "ready, but a replica of Redis is behind");
  };
  return section("processes", "section.wide", "Processes",
    table(list, "", [
      { title: "Process", cell: (process) => element("span", place(process), process === list[0] && element("span.tag", "this one")) },
      { title: "Version", cell: (process) => process.version },
      { title: "State", cell: state },
      { title: "Held", cell: (process) => process.held.toLocaleString("en"), isNumber: true },
      { title: "Waiting", cell: (process) => process.waiting.toLocaleString("en"), isNumber: true },
    ]));
}

/**
 * @param {Party[]} list
 * @param {string} ifEmpty
 * @param {string} title
 */
function parties(list, ifEmpty, title) {
  return table(list, ifEmpty, [
    { title: "Route or call", cell: (party) => element(party.host === null ? "span.warn" : "span", party.label) },
    { title: "Process", cell: place },
    { title: "Request", cell: (party) => party.request_id ?? "–" },
    { title, cell: (party) => duration(party.held_ms ?? party.waited_ms), isNumber: true },
  ]);
}

/**
 * @param {Activity} lock
 * @param {boolean} mayRelease
 */
function oneLock(lock, mayRelease) {
  const release = Object.assign(element("button.danger", "Release by force…"), { id: "release" });
  Object.assign(release.dataset, { name: lock.name, holder: lock.holders[0] ?? "", who: holders(lock).textContent });
  return section(`lock-${lock.kind}`, "section.wide", element("span", element("code", lock.name), element("span.tag", kindOf(lock))),
    lock.holding > 0 && element("p.faint", `Its lease ends in ${duration(lock.ttl_ms)} unless it is renewed.`),
    element("h3", counted(lock.holding, "holder", "holders")), parties(lock.held_by, "Nobody holds it.", "Held for"),
    element("h3", counted(lock.waiting, "waiter", "waiters")), parties(lock.waiters, "Nobody waits for it.", "Waiting for"),
    mayRelease && lock.holding > 0 && LOCK_KINDS.includes(lock.kind) && element("div.buttons", release));
}

// Loading and drawing

/**
 * @param {string} path
 * @param {string} [method]
 */
async function load(path, method = "GET") {
  const response = await fetch(BASE + path, { method, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `status ${response.status}`);
}

/** @param {unknown} error */
const reason = (error) => (error instanceof Error ? error.message : String(error));

/**
 * Changes `old` to look like `fresh` and keeps what is the same, so that focus and selection survive.
 * @param {Node} old
 * @param {Node} fresh
 */
function update(old, fresh) {
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((child, index) => {
    const before = olds[index];
    if (before === undefined) old.appendChild(child);
    else if (child instanceof Element && before.cloneNode().isEqualNode(child.cloneNode())) update(before, child);
    else if (!before.isEqualNode(child)) old.replaceChild(child, before);
  });
  olds.slice(freshes.length).forEach((child) => child.remove());
}

/**
 * @param {string} id
 * @param {Child[]} children
 */
function show(id, ...children) {
  const href = document.activeElement?.getAttribute("href");
  update(byId(id), element("div", ...children));
  // A row that has moved is a new element.
  if (href && document.activeElement === document.body) {
    [...document.links].find((link) => link.getAttribute("href") === href)?.focus({ preventScroll: true });
  }
}

/** @param {Fleet} fleet */
function showHealth({ processes: [own, ...others], silent }) {
  const unready = others.filter((process) => process.reason !== null).length;
  if (own.reason !== null) show("health", element("span.bad", "● Not ready"));
  else if (own.warning !== null || unready + silent > 0) show("health", element("span.warn", "● Ready, with warnings"));
  else show("health", element("span.good", "● Ready"));
  show("problems",
    own.reason !== null && element("p.problem.bad", element("strong", "The lock store is unavailable: "), own.reason,
      ". Other processes and their locks may be missing below."),
    own.reason === null && own.warning !== null && element("p.problem.warn", element("strong", "Replication is not keeping up: "), own.warning),
    unready > 0 && element("p.problem.warn", `${counted(unready, "other process is", "other processes are")} not ready.`),
    silent > 0 && element("p.problem.warn", `${counted(silent, "process is", "processes are")} connected but did not answer.`));
}

/**
 * @param {string} name
 * @param {boolean} mayRelease
 * @returns {Promise<Child[]>}
 */
async function viewOfOne(name, mayRelease) {
  const back = element("p.totals", Object.assign(element("a", "← All locks"), { href: "#" }));
  try {
    /** @type {{locks: Activity[]}} */
    const found = await load(`/locks?name=${encodeURIComponent(name)}`);
    const free = section("free", "section.wide", element("code", name), element("p.faint", "Nobody holds it or waits for it."));
    return [back, found.locks.length === 0 && free, ...found.locks.map((lock) => oneLock(lock, mayRelease))];
  } catch (error) {
    return [back, section("failed", "section.wide", element("code", name), element("p.bad", reason(error)))];
  }
}

async function refresh() {
  const mine = ++round;
  const name = new URLSearchParams(location.hash.slice(1)).get("name");
  clearTimeout(timer);
  try {
    /** @type {{fleet: Fleet, may_release: boolean}} */
    const { fleet, may_release: mayRelease } = await load(`/overview?search=${encodeURIComponent(name ?? search.value)}`);
    const content = name === null
      ? [totals(fleet), deadlocks(fleet.deadlocks), locks(fleet), hottest(fleet), jobs(fleet.jobs), processes(fleet.processes)]
      : [...await viewOfOne(name, mayRelease), deadlocks(fleet.deadlocks.filter((cycle) => cycle.some((member) => member.holds === name)))];
    if (mine !== round) return;
    showHealth(fleet);
    show("content", ...content);
  } catch (error) {
    if (mine !== round) return;
    show("health", element("span.bad", "● Out of date"));
    show("problems", element("p.problem.bad", `The page could not be refreshed (${reason(error)}). What is shown is out of date.`));
  }
  if (!isPaused && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

async function releaseByForce() {
  const name = byId("confirm-name").textContent ?? "";
  dialog.close();
  try {
    // If the lock has changed hands since the dialog opened, its new holder is left alone.
    const query = new URLSearchParams({ name, holder: dialog.dataset.holder ?? "" });
    const { released } = await load(`/locks?${query}`, "DELETE");
    show("notice", element("code", name), released ? " was released." : " had already been released by that holder.");
  } catch (error) {
    show("notice", element("span.bad", `It was not released: ${reason(error)}`));
  }
  await refresh();
}

byId("content").addEventListener("click", ({ target }) => {
  if (target instanceof HTMLElement && target.id === "release") {
    byId("confirm-name").textContent = target.dataset.name ?? "";
    byId("confirm-holder").textContent = `It is held by ${target.dataset.who}.`;
    dialog.dataset.holder = target.dataset.holder;
    dialog.showModal();
  }
});
byId("confirm-no").addEventListener("click", () => dialog.close());
byId("confirm-yes").addEventListener("click", releaseByForce);
byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
  if (isPaused) clearTimeout(timer);
  else void refresh();
});
search.addEventListener("input", () => {
  if (location.hash.length > 1) location.hash = "";
  // It waits for the next key, so that a word is one question to the fleet.
  clearTimeout(timer);
  round += 1;
  timer = setTimeout(refresh, 150);
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && document.activeElement !== search && !dialog.open) {
    event.preventDefault();
    search.focus();
  }
});
addEventListener("hashchange", () => {
  show("notice");
  void refresh();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !isPaused) void refresh();
});
void refresh();
