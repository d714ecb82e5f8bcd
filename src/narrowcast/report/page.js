"use strict";

for (const button of document.querySelectorAll(".copy")) {
  const code = button.closest("figure").querySelector("pre");
  button.hidden = false;
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}

// Only one page of rows is in the document at a time, so the browser lays out no more however large the model is.
function manageLayers(table) {
  const [search, format, showing, pager, previous, next] = ["search", "format", "showing", "pager", "previous", "next"].map(
    (id) => document.getElementById(id),
  );
  const headers = [...table.tHead.rows[0].cells];
  const body = table.tBodies[0];
  const pageSize = Number(table.dataset.page);
  const compareText = new Intl.Collator("en", { numeric: true }).compare;
  const kinds = headers.map((header) => header.dataset.kind);
  const layers = Array.from(body.rows, (row) => {
    const keys = [];
    let words = "";
    for (let cell = row.firstElementChild; cell; cell = cell.nextElementSibling) {
      const isText = kinds[keys.length] === "text";
      const key = isText ? cell.textContent.trim() : cell.getAttribute("data-value");
      if (isText) words += ` ${key}`;
      keys.push(key ? (isText ? key : Number(key)) : null);
    }
    return { row, keys, words: words.toLowerCase() };
  });
  const largest = kinds.map((kind, column) => kind === "share" && layers.reduce((most, { keys }) => Math.max(most, keys[column]), 0));
  let sorted = layers;
  let matching = layers;
  let start = 0;

  function show(from) {
    start = from;
    const page = matching.slice(start, start + pageSize);
    for (const { row, keys } of page) {
      row.hidden = false;
      kinds.forEach((kind, column) => {
        if (kind === "share") row.cells[column].style.setProperty("--share", keys[column] / largest[column] || 0);
      });
    }
    body.replaceChildren(...page.map(({ row }) => row));
    table.parentElement.scrollTop = 0;
    const count = (number) => number.toLocaleString("en");
    const range = matching.length > pageSize ? `${count(start + 1)}–${count(start + page.length)} of ` : "";
    const total = matching.length < layers.length ? ` matching, of ${count(layers.length)}` : "";
    showing.textContent = `${range}${count(matching.length)}${total} ${layers.length === 1 ? "layer" : "layers"}`;
    pager.hidden = matching.length <= pageSize;
    // A button that is really disabled would lose the keyboard's focus.
    previous.setAttribute("aria-disabled", start === 0);
    next.setAttribute("aria-disabled", start + pageSize >= matching.length);
  }

  function filter() {
    const terms = search.value.toLowerCase().split(/\s+/);
    const fits = ({ dataset }) => (format.value === "float" ? "float" in dataset : dataset.format === format.value);
    matching = sorted.filter(({ row, words }) => (!format.value || fits(row)) && terms.every((term) => words.includes(term)));
    show(0);
  }

  function sort(header, column) {
    const was = header.getAttribute("aria-sort");
    const descending = was ? was === "ascending" : kinds[column] === "share";
    for (const other of headers) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const compare = kinds[column] === "text" ? compareText : (a, b) => a - b;
    // A layer with nothing in this column comes last, either way.
    const known = layers.filter(({ keys }) => keys[column] !== null);
    known.sort((a, b) => (descending ? -1 : 1) * compare(a.keys[column], b.keys[column]));
    sorted = known.concat(layers.filter(({ keys }) => keys[column] === null));
    filter();
  }

  headers.forEach((header, column) => (header.querySelector("button").onclick = () => sort(header, column)));
  search.oninput = format.onchange = filter;
  previous.onclick = () => show(Math.max(start - pageSize, 0));
  next.onclick = () => show(start + pageSize < matching.length ? start + pageSize : start);
  search.parentElement.hidden = false;
  filter();
}

document.querySelectorAll("#layer-table").forEach(manageLayers);
