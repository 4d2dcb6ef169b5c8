const search = document.getElementById("search");
const outcome = document.getElementById("outcome");
const rows = [...document.querySelectorAll(".row")].map((row) => [row, row.textContent.toLowerCase()]);

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  let matches = 0;
  for (const [row, text] of rows) {
    const wanted = !outcome.value || row.classList.contains(outcome.value);
    row.hidden = !(wanted && words.every((word) => text.includes(word)));
    matches += !row.hidden;
  }
  document.getElementById("matches").textContent = `${matches} of ${rows.length} shown`;
}

// A link can carry a search: report.html#q=words
search.value = new URLSearchParams(location.hash.slice(1)).get("q") ?? "";
search.addEventListener("input", filter);
outcome.addEventListener("input", filter);
filter();
