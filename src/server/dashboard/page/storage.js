// storage.js: values that outlive a reload, until the tab is closed.
//
// A browser throws if storage is blocked or full. The value then lasts only until a reload.

// The name of the saved chat. Change its version with the shape of a turn, since a tab may outlive an upgrade.
export const CHAT = "chat-1";

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export const load = (name) => withStorage((storage) => JSON.parse(storage.getItem(`riffle-${name}`)));

// Returns whether it was saved.
export function save(name, value) {
  return withStorage((storage) => {
    storage.removeItem(`riffle-${name}`); // so that no older value stays if this one does not fit
    storage.setItem(`riffle-${name}`, JSON.stringify(value));
    return true;
  });
}
