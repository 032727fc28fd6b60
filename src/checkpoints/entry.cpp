#include "checkpoints/entry.hpp"

#include <utility>

#include "base/support/error.hpp"
#include "base/support/hash.hpp"

namespace bitlathe::checkpoints {
namespace {

std::shared_ptr<void> load_bytes(const Entry& entry, bool with_codes = true) {
  auto holders = std::make_shared<std::vector<std::shared_ptr<void>>>(1, entry.array.memory);
  for (const auto& [image, bytes, are_codes] : entry.stored) {
    if (with_codes || !are_codes) holders->push_back(image->load(bytes));
  }
  return holders;
}

}  // namespace

std::int64_t Entry::stored_size() const {
  std::int64_t size = 0;
  for (const StoredBytes& part : stored) size += std::ssize(part.bytes);
  return size;
}

void add_entry(Entries& entries, std::string name, Entry entry) {
  if (const auto found = entries.find(name); found != entries.end())
    throw value_error("'{}' is in '{}' and again in '{}'", name, found->second.file, entry.file);
  entries.emplace(std::move(name), std::move(entry));
}

Array open_array(const Entry& entry) { return {entry.array.view, load_bytes(entry)}; }

WeightSource open_weight(std::string_view name, const Entry& entry) {
  const std::shared_ptr<void> holder = load_bytes(entry);
  WeightSource source = loaded_weight(name, entry);
  source.slab = [holder, slab = source.slab](std::int64_t first_row, std::int64_t rows) {
    return slab(first_row, rows);
  };
  return source;
}

WeightSource describe_weight(std::string_view name, const Entry& entry) {
  const std::shared_ptr<void> holder = load_bytes(entry, false);
  WeightSource source = loaded_weight(name, entry);
  source.slab = nullptr;
  return source;
}

WeightSource loaded_weight(std::string_view name, const Entry& entry) {
  const auto named = [where = text("'{}' in '{}'", name, entry.file)](const auto& work) {
    try {
      return work();
    } catch (const Error& error) {
      throw value_error("{}: {}", where, error.what());
    }
  };
  WeightSource source = named(entry.open);
  source.slab = [named, slab = source.slab](std::int64_t first_row, std::int64_t rows) {
    return named([&] { return slab(first_row, rows); });
  };
  return source;
}

std::string digest_of(const Entry& entry) {
  std::string digest = "of";
  for (const StoredBytes& part : entry.stored)
    digest = hash(digest.append(hash({reinterpret_cast<const char*>(part.bytes.data()), part.bytes.size()})));
  return digest;
}

Entry slice_of(Entry tensor, std::int64_t number) {
  std::span<const std::byte>& bytes = tensor.stored.at(0).bytes;
  const std::size_t size = bytes.size() / std::exchange(tensor.array.view.shape.at(0), 1);
  bytes = bytes.subspan(number * size, size);
  tensor.array.view.data = const_cast<std::byte*>(bytes.data());
  return tensor;
}

}  // namespace bitlathe::checkpoints
