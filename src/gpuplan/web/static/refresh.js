// Replaces the live parts in place, so that the scroll position and a half-typed search survive.
const SECONDS = 15;

async function refresh() {
  // Not location.href: fetch refuses an address that holds a login.
  const address = location.origin + location.pathname + location.search;
  const response = await fetch(address, { signal: AbortSignal.timeout(60_000) });
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!fresh.getElementById("content")) throw new Error("This is no page of the dashboard.");
  if (fresh.title !== document.title) return location.reload();
  for (const part of document.querySelectorAll("[data-live]")) part.replaceWith(fresh.getElementById(part.id));
}

async function keepFresh() {
  if (!document.hidden && getSelection().isCollapsed) {
    document.getElementById("offline").hidden = await refresh().then(() => true, () => false);
  }
  setTimeout(keepFresh, SECONDS * 1000);
}

setTimeout(keepFresh, SECONDS * 1000);
