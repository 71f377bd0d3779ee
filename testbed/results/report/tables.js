// Tables that sort and filter. A long one gets its rows as the reader scrolls.

const ROWS_AT_A_TIME = 400;
const FEW_ROWS = 10; // need no filter
const LONG_TEXT = 50; // characters, past which a cell wraps
const NUMBER = /^-?\d[\d,]*(\.\d+)?(e[-+]?\d+)?(?![\d.:])/;
const SECONDS = { min: 60, h: 3600 };
const collator = new Intl.Collator("en", { numeric: true });

// A cell that begins with a number sorts by it, and before all words.
function sortKey(cell) {
  const found = cell.match(NUMBER);
  if (!found) return Infinity;
  return Number(found[0].replaceAll(",", "")) * (SECONDS[cell.slice(found[0].length + 1)] ?? 1);
}

function fillTable(details, { columns, rows, links, marks }, visit) {
  const body = element("tbody");
  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
  const tally = element("span", { className: "note" });
  const aligns = columns.map((_, column) => (rows.some((row) => /^-?\d/.test(row[column])) ? "" : "words"));
  let order = [...rows.keys()];
  let kept = order;

  function makeRow(number) {
    const cells = rows[number].map((text, column) => {
      const cell = element("td", { className: aligns[column] }, text);
      cell.classList.toggle("long", text.length > LONG_TEXT);
      cell.classList.toggle("missed", text.startsWith("missed: "));
      return cell;
    });
    const row = element("tr", {}, ...cells);
    if (links[number]) cells[0].replaceChildren(element("a", { href: links[number] }, rows[number][0]));
    if (marks.length) {
      cells[0].replaceChildren(element("button", {}, rows[number][0]));
      Object.assign(row, { className: "leads", onclick: () => visit(marks[number]) });
    }
    return row;
  }

  function addRows() {
    body.append(...kept.slice(body.rows.length, body.rows.length + ROWS_AT_A_TIME).map(makeRow));
  }

  function refill() {
    const words = filter.value.toLowerCase().split(" ");
    kept = order.filter((number) => {
      const text = rows[number].join("\n").toLowerCase();
      return words.every((word) => text.includes(word));
    });
    tally.textContent = `${kept.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} rows`;
    body.replaceChildren();
    addRows();
  }

  function sortBy(column) {
    const sign = headings[column].ariaSort === "ascending" ? -1 : 1;
    for (const heading of headings) heading.ariaSort = null;
    headings[column].ariaSort = sign > 0 ? "ascending" : "descending";
    const keys = rows.map((row) => sortKey(row[column]));
    order = order.toSorted((a, b) => sign * (keys[a] - keys[b] || collator.compare(rows[a][column], rows[b][column])));
    refill();
  }

  const headings = columns.map((name, column) =>
    element("th", { className: aligns[column] }, element("button", { onclick: () => sortBy(column) }, name)),
  );
  const box = element("div", {}, element("table", {}, element("thead", {}, element("tr", {}, ...headings)), body));
  box.onscroll = () => {
    if (box.scrollTop + 3 * box.clientHeight > box.scrollHeight) addRows();
  };
  filter.oninput = refill;
  if (rows.length > FEW_ROWS) details.append(filter, tally);
  details.append(box);
  if (details.open) refill();
  else details.addEventListener("toggle", refill, { once: true });
}
