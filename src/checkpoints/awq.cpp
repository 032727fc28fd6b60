// qweight [K, N / 8] and qzeros [groups, N / 8] have eight rows of the weight in each word. From the lowest nibble up:
//
//   0 2 4 6 1 3 5 7
#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {

WeightSource read_awq(const Layer& layer) {
  const Settings bits = layer.config["bits"].otherwise(layer.config["w_bit"]);
  if (bits.integer(4) != 4) throw bits.refusal("AWQ has 4 bits");
  const Array& qweight = layer.tensor("qweight", DType::int32, 2);
  const Shape shape{8 * qweight.view.shape[1], qweight.view.shape[0]};
  const Shape& given = layer.floats("scales").view.shape;
  if (given.size() != 2 || given[1] != shape[0]) {
    throw value_error("scales has shape {}, but in AWQ a qweight of shape {} needs [groups, {}]", bracketed(given),
                      bracketed(qweight.view.shape), shape[0]);
  }
  Array scales = transposed(layer.floats("scales"));
  std::vector<Grid> candidates;
  for (const Settings& size : layer.values_of(layer.config["q_group_size"] ? "q_group_size" : "group_size"))
    candidates.push_back({1, grid_extent(size)});
  if (layer.config && candidates.empty()) throw layer.config["group_size"].refusal("AWQ needs it");
  const Grid grid = layer.grid_of("scales", scales, shape, candidates);
  if (shape[1] % grid.columns != 0)
    throw value_error("K is {}, but AWQ has whole groups of {}", shape[1], grid.columns);

  const Array zeros = host_array(DType::uint16, scales.view.shape);
  read_nibble_columns(layer.shaped("qzeros", DType::int32, {given[0], shape[0] / 8}).view, 0,
                      {static_cast<Code*>(zeros.view.data), static_cast<std::size_t>(element_count(given))}, true);
  return coded_source(shape, make_stored_scheme(format_named("uint4"), shape, grid.columns), {{scales, zeros}},
                      [qweight](std::int64_t first_row, std::span<Code> codes) {
                        read_nibble_columns(qweight.view, first_row, codes, true);
                      });
}

}  // namespace bitlathe::checkpoints
