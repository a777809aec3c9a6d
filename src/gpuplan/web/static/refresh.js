// Keeps a page up to date, and says so whenever it is not.
const SECONDS = 15;
const SILENT = "The server does not answer, so this page is stale: what it shows is out of date. It keeps trying.";
const REFUSED = "The server no longer accepts your token, so this page is stale. Reload it, and give a new token.";
const SELECTED = "This page is not refreshed while text is selected, so it may be stale.";
let timer, isFetching = false;

const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || node.getAttribute?.("href") || ""}`;

// Makes `old` look like `fresh`, but keeps its elements, and with them focus, scrolling and what was typed.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const spare = new Map();
  for (const child of old.childNodes) spare.set(keyOf(child), []);
  for (const child of old.childNodes) spare.get(keyOf(child)).push(child);
  const pairs = [...fresh.childNodes].map((child) => [spare.get(keyOf(child))?.shift(), child]);
  for (const child of [...spare.values()].flat()) child.remove();
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) update(kept, child);
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

function warn(text) {
  const warning = document.getElementById("stale");
  if (warning.textContent !== text) warning.textContent = text;
  warning.hidden = !text;
  document.body.classList.toggle("stale", Boolean(text));
}

async function refresh() {
  // Not location.href: fetch refuses an address that holds a login.
  const address = location.origin + location.pathname + location.search;
  const response = await fetch(address, { headers: { "X-Requested-With": "fetch" }, signal: AbortSignal.timeout(60_000) });
  if (response.status === 401) return REFUSED;
  if (response.headers.get("Content-Type") === "application/json") {
    const { detail } = await response.json();
    if (typeof detail === "string") return `This page is stale. ${detail}`;
  }
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!fresh.getElementById("content")) throw new Error("This is no page of the dashboard.");
  if (!getSelection().isCollapsed) return SELECTED;
  const focused = document.activeElement;
  document.title = fresh.title;
  for (const part of ["header", "main"]) update(document.querySelector(part), fresh.querySelector(part));
  // A row that changes its place loses the focus.
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  return "";
}

async function keepFresh() {
  if (isFetching || document.hidden) return;
  clearTimeout(timer);
  isFetching = true;
  const late = setTimeout(warn, SECONDS * 1000, SILENT);
  warn(await refresh().catch(() => SILENT));
  clearTimeout(late);
  isFetching = false;
  timer = setTimeout(keepFresh, SECONDS * 1000);
}

// A chart that is wider than the screen opens at the present.
for (const line of document.querySelectorAll(".timeline .now")) {
  line.closest(".scrolls").scrollLeft = line.getBoundingClientRect().x - innerWidth / 2;
}

timer = setTimeout(keepFresh, SECONDS * 1000);
document.addEventListener("visibilitychange", keepFresh);
