// Unpacks what page.py wrote, and fills the page. Text only ever enters the page as text nodes.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

async function fillPage() {
  const [data, attached] = await Promise.all([unpack("data").json(), unpack("attached").arrayBuffer()]);
  const timeline = data.timeline && new Timeline(data.timeline, data.marks, new Uint8Array(attached));
  document.querySelectorAll("details.table").forEach((details, number) => {
    fillTable(details, data.tables[number], (mark) => timeline.visit(data.marks[mark]));
  });
  await timeline?.show();
  document.body.classList.add("ready");
}

fillPage();
