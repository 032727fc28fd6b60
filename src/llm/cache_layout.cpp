#include "llm/cache_layout.hpp"

#include <algorithm>

#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::llm {
namespace {

// In bytes: of the keys, which are as many as the values that follow them, and of the scales after those.
std::int64_t size_of_keys(const Decoder& model, const LayerConfig& layer) {
  return layer.key_heads * page_tokens * layer.head_width * size_of(model.cache);
}

std::int64_t size_of_scales(const Decoder& model, const LayerConfig& layer) {
  return model.cache == DType::int8 ? layer.key_heads * 2 * page_tokens * 4 : 0;
}

std::int64_t size_of_layers(const Decoder& model, std::size_t count) {
  std::int64_t size = 0;
  for (const LayerConfig& layer : std::span(model.config.layers).first(count))
    size += layer.has_cache() ? 2 * size_of_keys(model, layer) + size_of_scales(model, layer) : 0;
  return size;
}

std::int64_t records_in_page(const Decoder& model) {
  return page_size(model) / 4 / model.config.delta_heads.record_length();
}

// The same part of each page.
ArrayView in_pages(const CacheLayout& layout, const Decoder& model, std::int64_t offset, DType dtype, Shape shape) {
  Shape strides = row_major_strides(shape);
  shape.insert(shape.begin(), layout.pages);
  strides.insert(strides.begin(), page_size(model) / size_of(dtype));
  return {static_cast<std::byte*>(layout.address) + offset, dtype, shape, strides, model.facts->memory};
}

}  // namespace

LayerCache CacheLayout::of_layer(const Decoder& model, std::size_t layer) const {
  const LayerConfig& sizes = model.config.layers[layer];
  const auto part = [&](int number, DType dtype, const Shape& shape) {
    return in_pages(*this, model, size_of_layers(model, layer) + number * size_of_keys(model, sizes), dtype, shape);
  };
  const Shape shape{sizes.key_heads, page_tokens, sizes.head_width};
  LayerCache cache{part(0, model.cache, shape), part(1, model.cache, shape), {}};
  if (model.cache == DType::int8) cache.scales = part(2, DType::float32, {sizes.key_heads, 2, page_tokens});
  return cache;
}

ArrayView CacheLayout::records(const Decoder& model) const {
  return in_pages(*this, model, 0, DType::float32, {records_in_page(model), model.config.delta_heads.record_length()});
}

std::int64_t page_size(const Decoder& model) {
  return std::max(size_of_layers(model, model.config.layers.size()),
                  round_up(4 * model.config.delta_heads.record_length(), 256));
}

std::int64_t pages_in_state(const Decoder& model) {
  const std::int64_t records = model.config.recurrent_layers() * model.config.delta_heads.value_heads;
  return records > 0 ? ceil_div(records, records_in_page(model)) : 0;
}

}  // namespace bitlathe::llm
