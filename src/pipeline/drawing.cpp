// Each pass takes as many columns as its time comes to, and at least one.
#include "pipeline/drawing.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

namespace troupe {

ScheduleDrawing detail::draw_passes(const PassOrder& order, std::vector<std::size_t> peak_bytes) {
  constexpr double most_columns = 240, columns_of_a_pass = 3;
  ScheduleDrawing drawing{.text = {},
                          .peak_micro_batches = std::vector<double>(order.places),
                          .peak_bytes = std::move(peak_bytes)};
  double busy = 0, shortest = INFINITY;
  for (const Pass& pass : order.passes) {
    drawing.length = std::max(drawing.length, pass.end);
    busy += pass.end - pass.start;
    shortest = std::min(shortest, pass.end - pass.start);
  }
  if (drawing.length == 0) return drawing;
  drawing.idle_share = std::max(1 - (busy / order.places / drawing.length), 0.0);

  const double scale = std::min((columns_of_a_pass + (order.chunks > 1 ? 1 : 0)) / shortest,
                                most_columns / drawing.length);
  const auto column = [&](double time) {
    return static_cast<std::size_t>(std::lround(time * scale));
  };
  std::vector<std::string> lines(order.places);
  std::vector<double> held(order.places);
  for (const Pass& pass : order.passes) {
    const int place = pass.stage % order.places;
    std::string label = fmt::format("{}{}{}", "FBIW"[static_cast<int>(pass.kind)], pass.micro_batch,
                                    std::string(pass.stage / order.places, '\''));
    std::string& line = lines[place];
    line.resize(std::max(line.size(), column(pass.start)), '.');
    const std::size_t width = std::max(column(pass.end), line.size() + 1) - line.size();
    if (label.size() > width) label.resize(1);
    label.resize(width, '-');
    line += label;
    held[place] += pass.is_forward() ? 1 : pass.gives_weights() ? -1 : 0;
    drawing.peak_micro_batches[place] =
        std::max(drawing.peak_micro_batches[place], held[place] / order.chunks);
  }
  const std::size_t columns = std::ranges::max(lines, {}, &std::string::size).size();
  for (int place = 0; place < order.places; ++place) {
    drawing.text += fmt::format("stage {:<2} {:.<{}}  holds {:.3g}", place, lines[place], columns,
                                drawing.peak_micro_batches[place]);
    if (!drawing.peak_bytes.empty())
      drawing.text +=
          fmt::format(", {:.1f} MiB", static_cast<double>(drawing.peak_bytes[place]) / (1 << 20));
    drawing.text += '\n';
  }
  drawing.text += fmt::format("{:.1f}% idle, over {}\n", 100 * drawing.idle_share,
                              drawing.peak_bytes.empty()
                                  ? fmt::format("the time of {:g} forward passes", drawing.length)
                                  : fmt::format("{:.3f} ms", 1e3 * drawing.length));
  return drawing;
}

ScheduleDrawing draw_schedule(const Schedule& schedule) {
  return detail::draw_passes({"draw_schedule", schedule});
}

}  // namespace troupe
