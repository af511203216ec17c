// Progressive enhancement: polls the page to update [data-live] elements, and adds keyboard shortcuts.
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const { page, pollIntervalMs } = document.body.dataset;

function replaceElement(element, replacement) {
  // A non-empty data-live is the version of an element with a form, which is replaced only when that changes.
  // An element that is being clicked or has selected text is not replaced.
  const isUnchanged = element.dataset.live ? element.dataset.live === replacement.dataset.live : element.isEqualNode(replacement);
  if (isUnchanged || element.matches(":active") || (!getSelection().isCollapsed && getSelection().containsNode(element, true))) return;
  // Restore focus by link or form, not by index, because rows are reordered.
  const getControlKey = (control) => control.getAttribute("href") ?? control.form?.innerHTML;
  const focusedKey = element.contains(document.activeElement) && getControlKey(document.activeElement);
  element.replaceWith(replacement);
  queryAll("a, button", replacement).find((control) => getControlKey(control) === focusedKey)?.focus({ preventScroll: true });
}

async function refreshPage() {
  try {
    if (document.hidden) return;
    const response = await fetch(location.href, { signal: AbortSignal.timeout(5000) });
    const nextDocument = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!nextDocument.body.dataset.page) throw new Error("not a page of the console");
    if (nextDocument.body.dataset.page !== page) return location.reload();
    for (const element of queryAll("[data-live]")) replaceElement(element, nextDocument.getElementById(element.id) ?? element);
    document.getElementById("offline").hidden = true;
  } catch {
    document.getElementById("offline").hidden = false;
  } finally {
    setTimeout(refreshPage, pollIntervalMs);
  }
}
if (pollIntervalMs > 0) setTimeout(refreshPage, pollIntervalMs);

// A long search is paginated: follow the cursor until a page has results.
for (const link of queryAll("#continue-search")) location.replace(link.href);

document.getElementById("select-all")?.addEventListener("change", ({ target }) => {
  for (const checkbox of queryAll("[name=ids]", target.form)) checkbox.checked = target.checked;
});

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input:not([type=checkbox]), textarea, select")) return;
  const rows = queryAll("a.row"), row = event.target.closest("tr"), rowIndex = rows.indexOf(row?.querySelector("a.row"));
  const target = { "/": queryAll("[type=search]").at(-1), j: rows[rowIndex + 1], k: rows[rowIndex - 1] }[event.key];
  if (target) event.preventDefault(), target.focus();
  if (event.key === "x") row?.querySelector("[type=checkbox]")?.click();
});
