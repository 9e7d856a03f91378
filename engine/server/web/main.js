// Joins the page's parts. The address's fragment names the open conversation, so that a reload finds it again.

import { Chat } from "./chat.js";
import { Connection } from "./connection.js";
import { Dashboard } from "./dashboard.js";
import { byId, messageOf, notify } from "./dom.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Store } from "./store.js";

addEventListener("unhandledrejection", ({ reason }) => notify(`Something went wrong: ${messageOf(reason)}`));

const store = new Store();
const dashboard = new Dashboard();
const connection = new Connection((status) => {
  const name = byId("model", HTMLElement);
  name.title = status.model;
  name.textContent = status.model.split("/").at(-1) ?? "";
  dashboard.record(status);
});
/** @type {Settings} */
const settings = new Settings((system) => chat.setSystem(system));
const chat = new Chat(store, settings, connection);
const sidebar = new Sidebar(store, {
  openId: () => chat.conversation.id,
  open: (id) => void open(id),
  delete: (id) => chat.delete(id),
});

/** @param {string} id Empty for a new conversation. */
async function open(id) {
  await chat.open(id);
  showView("chat");
  showSidebar(false);
  if (byId("key-form", HTMLElement).hidden) {
    chat.focus();
  }
  updateAddress();
  await sidebar.refresh();
}

function updateAddress() {
  const { id, messages } = chat.conversation;
  history.replaceState(null, "", messages.length > 0 ? `#${new URLSearchParams({ chat: id })}` : location.pathname);
}

function openAddressed() {
  return open(new URLSearchParams(location.hash.slice(1)).get("chat") ?? "");
}

/** @param {"chat" | "engine"} shown */
function showView(shown) {
  for (const view of ["chat", "engine"]) {
    byId(view, HTMLElement).hidden = view !== shown;
    byId(`show-${view}`, HTMLElement).ariaPressed = String(view === shown);
  }
}

/**
 * On a narrow screen the list takes the place of the view.
 * @param {boolean} isShown
 */
function showSidebar(isShown) {
  document.body.classList.toggle("browsing", isShown);
}

const clicks = {
  "new-chat": () => void open(""),
  "show-chat": () => showView("chat"),
  "show-engine": () => showView("engine"),
  "open-settings": () => settings.open(chat.conversation.system, connection.props),
  "open-sidebar": () => {
    showSidebar(true);
    byId("close-sidebar", HTMLElement).focus();
  },
  "close-sidebar": () => {
    showSidebar(false);
    byId("open-sidebar", HTMLElement).focus();
  },
  dismiss: () => notify(""),
};
for (const [id, action] of Object.entries(clicks)) {
  byId(id, HTMLElement).addEventListener("click", action);
}
addEventListener("hashchange", openAddressed);
await openAddressed();
store.addEventListener("change", updateAddress);
