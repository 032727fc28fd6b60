#include "base/layout/picture.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <sstream>
#include <vector>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"

namespace bitlathe {
namespace {

// In pixels.
constexpr std::int64_t letter_width = 7;
constexpr std::int64_t line_height = 13;
constexpr std::int64_t padding = 8;

constexpr std::int64_t wrap = 32;
constexpr std::int64_t most_lines = 4;  // in a layout's cell

using AxisSpan = std::span<const Layout::Axis>;

struct Lines {
  explicit Lines(std::string_view words) {
    std::istringstream stream{std::string(words)};
    for (std::string line; std::getline(stream, line); height += line_height) {
      width = std::max(width, letter_width * std::ssize(line));
      each.push_back(line);
    }
  }

  std::vector<std::string> each;
  std::int64_t width = 0;
  std::int64_t height = 0;
};

std::string escaped(std::string_view words) {
  std::string result;
  for (const char byte : words) {
    if (byte == '<' || byte == '>' || byte == '&') {
      result += text("&#{};", static_cast<int>(byte));
    } else {
      result += static_cast<unsigned char>(byte) < ' ' ? '?' : byte;  // XML cannot hold control characters
    }
  }
  return result;
}

std::string written(const Lines& lines, std::int64_t x, std::int64_t top) {
  return join(lines.each, "", [&](const std::string& line) {
    return text(R"(<text x="{}" y="{}">{}</text>)", x, (top += line_height) - 3, escaped(line));
  });
}

// Pale colours, each a golden angle round the colour wheel from the last.
std::string fill_of(std::optional<std::int64_t> colour) {
  return colour ? text("hsl({}, 70%, 84%)", (*colour % 360 + 360) * 137 % 360) : "white";
}

std::int64_t count_of(AxisSpan axes) {
  std::int64_t count = 1;
  for (const Layout::Axis& axis : axes) count *= axis.size();
  return count;
}

std::string names_of(AxisSpan axes) {
  return join(axes, ", ", [](const Layout::Axis& axis) { return text("{} ({})", axis.name, axis.size()); });
}

void check_cells(std::int64_t rows, std::int64_t columns) {
  if (std::min(rows, columns) < 1 || rows > most_pictured_cells / columns)
    throw value_error("a picture has 1 to {} cells, but this would have {} by {}", most_pictured_cells, rows, columns);
}

std::size_t coloured_input(AxisSpan inputs) {
  const auto found = std::ranges::find_if(
      inputs, [](const Layout::Axis& axis) { return axis.name == "thread" || axis.name == "lane"; });
  return found != inputs.end() ? found - inputs.begin() : 0;
}

// Row-major over the outputs.
std::vector<Cell> cells_of(const Layout& layout) {
  const AxisSpan inputs = layout.inputs();
  const AxisSpan outputs = layout.outputs();
  std::vector<std::vector<std::string>> labels(count_of(outputs));
  std::vector<std::int64_t> hits(labels.size());
  std::vector<Cell> cells(labels.size());
  Layout::Index index(inputs.size());
  for (std::int64_t number = 0; number < count_of(inputs); ++number) {
    for (std::int64_t axis = std::ssize(inputs), rest = number; axis-- > 0; rest /= inputs[axis].size())
      index[axis] = rest % inputs[axis].size();
    const Layout::Index image = layout.apply(index);
    std::int64_t at = 0;
    for (std::size_t axis = 0; axis < outputs.size(); ++axis) at = at * outputs[axis].size() + image[axis];
    if (hits[at] == 0) cells[at].colour = inputs.empty() ? 0 : index[coloured_input(inputs)];
    if (++hits[at] <= most_lines)
      labels[at].push_back(join(index, ",", [](std::int64_t value) { return std::to_string(value); }));
  }
  for (std::size_t at = 0; at < cells.size(); ++at) {
    if (hits[at] > most_lines) labels[at].back() = text("+{}", hits[at] - most_lines + 1);
    cells[at].label = join(labels[at], "\n");
  }
  return cells;
}

}  // namespace

std::string picture(std::string_view title, std::int64_t rows, std::int64_t columns,
                    const std::function<Cell(std::int64_t row, std::int64_t column)>& cell_at) {
  check_cells(rows, columns);
  std::vector<Cell> cells;
  std::int64_t width = Lines(std::to_string(columns - 1)).width + padding;
  std::int64_t height = line_height + padding;
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    const Lines label(cells.emplace_back(cell_at(i / columns, i % columns)).label);
    width = std::max(width, label.width + padding);
    height = std::max(height, label.height + padding);
  }
  const Lines heading(title);
  const std::int64_t left = Lines(std::to_string(rows - 1)).width + 2 * padding;
  const std::int64_t top = heading.height + line_height + 2 * padding;
  std::string svg = text(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" font-family="monospace" )"
      R"(font-size="11" fill="black"><rect width="{0}" height="{1}" fill="white"/>{2}<g text-anchor="middle">)",
      std::max(left + columns * width, padding + heading.width) + padding, top + rows * height + padding,
      written(heading, padding, padding));
  for (std::int64_t column = 0; column < columns; ++column)
    svg += written(Lines(std::to_string(column)), left + column * width + width / 2, top - line_height - 2);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t y = top + row * height;
    svg += "\n" + written(Lines(std::to_string(row)), left / 2, y + (height - line_height) / 2);
    for (std::int64_t column = 0; column < columns; ++column) {
      const Cell& cell = cells[row * columns + column];
      const Lines label(cell.label);
      const std::int64_t x = left + column * width;
      svg += text(R"(<g><rect x="{}" y="{}" width="{}" height="{}" fill="{}" stroke="gray"/>{}</g>)", x, y, width,
                  height, fill_of(cell.colour), written(label, x + width / 2, y + (height - label.height) / 2));
    }
  }
  return svg + "\n</g></svg>\n";
}

std::string picture(const Layout& layout) {
  const AxisSpan inputs = layout.inputs();
  const AxisSpan outputs = layout.outputs();
  const std::int64_t count = count_of(outputs);
  const std::int64_t columns = outputs.size() > 1 ? outputs.back().size() : std::min(count, wrap);
  const std::int64_t rows = ceil_div(count, columns);
  check_cells(rows, columns);
  if (count_of(inputs) > most_pictured_inputs) {
    throw value_error("a picture shows at most {} input positions, but this layout has {}", most_pictured_inputs,
                      count_of(inputs));
  }
  std::string title = "cells: " + names_of(inputs);
  if (outputs.size() > 1) {
    title += text("\ndown: {}\nacross: {}", names_of(outputs.first(outputs.size() - 1)), names_of(outputs.last(1)));
  } else {
    title += text("\nacross: {}{}", names_of(outputs), rows > 1 ? text(", in rows of {}", wrap) : "");
  }
  std::vector<Cell> cells = cells_of(layout);
  cells.resize(rows * columns);
  return picture(title, rows, columns,
                 [&](std::int64_t row, std::int64_t column) { return cells[row * columns + column]; });
}

std::string picture(const Spread& spread, std::span<const std::int64_t> shape) {
  const std::int64_t count = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
  const std::int64_t columns = shape.size() > 1 ? shape.back() : std::min(count, wrap);
  const auto cell_at = [&](std::int64_t row, std::int64_t column) {
    std::int64_t rest = row * columns + column;
    if (rest >= count) return Cell{};
    std::vector<std::int64_t> index(shape.size());
    for (std::size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) index[axis] = rest % shape[axis];
    const Spread::Holder holder = spread.holder_of(index);
    return Cell{text("{},{}", holder.thread, holder.local), holder.thread};
  };
  return picture(text("cells: thread, register\nshape: {}", bracketed(shape)), ceil_div(count, columns), columns,
                 cell_at);
}

}  // namespace bitlathe
