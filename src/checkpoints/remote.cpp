#include "checkpoints/remote.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "base/support/cancellation.hpp"
#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/support/hash.hpp"
#include "checkpoints/checkpoint.hpp"
#include "checkpoints/gguf.hpp"
#include "checkpoints/settings.hpp"

namespace bitlathe::checkpoints {
namespace {

constexpr int most_attempts = 4;
constexpr std::int64_t longest_range = 8 << 20;
constexpr std::int64_t sample_size = 4096;

bool is_named_gguf(const std::string& name) { return normalized(name).ends_with(".gguf"); }

template <typename Step>
auto with_retries(const std::string& what, const Step& step) {
  for (int attempt = 1;; ++attempt) try {
      return step();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::system) throw;
      if (attempt == most_attempts)
        throw system_error("cannot read {} in {} attempts: {}", what, attempt, error.what());
      log(text("reading {} again: {}", what, error.what()));
      sleep_or_cancel(std::chrono::milliseconds(25 << 2 * (attempt - 1)));
    }
}

}  // namespace

Mirror::Mirror(Remote remote, const std::string& name, std::filesystem::path folder)
    : remote_(std::move(remote)), folder_(std::move(folder)) {
  const std::string index = name.empty() ? "model.safetensors.index.json" : name;
  const bool is_listed = add(index);
  if (!is_listed && !(name.empty() && add("model.safetensors")))
    throw system_error("'{}' has no {}, or does not let it be read", remote_.url,
                       name.empty() ? "model.safetensors or index of shards (a GGUF file must be named)" : name);
  if (is_named_gguf(name)) {
    for (const std::filesystem::path& shard : numbered_like(name)) add_shard(shard);
    return;
  }
  for (const char* settings : {"config.json", "generation_config.json", "quantize_config.json", "quant_config.json",
                               "hf_quant_config.json", "adapter_config.json"})
    add(settings);
  if (!is_listed || !index.ends_with(".json")) return;
  for (const Settings& place : Settings::read(folder_ / index)["weight_map"].items()) {
    const std::string shard = place.string();
    if (shard.find('/') != std::string::npos || shard.starts_with('.') || shard.ends_with(".json"))
      throw value_error("'{}/{}' names the shard '{}', which is no file beside it", remote_.url, index, shard);
    add_shard(shard);
  }
}

void Mirror::add_shard(const std::string& name) {
  if (!add(name)) throw system_error("the shard '{}/{}' is missing", remote_.url, name);
}

std::optional<RemoteFile> Mirror::find(const std::string& name) const {
  return with_retries(text("'{}/{}'", remote_.url, name), [&] { return remote_.find(name); });
}

// All of a JSON file, and of another at least its header. A header that is wrong is left for its reader to refuse.
std::string Mirror::head_of(const std::string& name, std::int64_t size) {
  if (is_named_gguf(name)) return gguf_header(std::bind_front(&Mirror::read, this, name), size);
  std::string head;
  const auto extend_to = [&](std::int64_t end) {
    if (std::cmp_greater(end, largest_header))
      throw value_error("'{}/{}' has more than {} bytes of settings or header", remote_.url, name, largest_header);
    const std::int64_t start = std::ssize(head);
    head.resize(end);
    read(name, start, std::as_writable_bytes(std::span(head)).subspan(start));
  };
  std::uint64_t length = 0;
  if (name.ends_with(".json") || name.ends_with(".jinja") || std::cmp_less(size, sizeof length)) {
    extend_to(size);
  } else {
    extend_to(sizeof length);
    std::memcpy(&length, head.data(), sizeof length);
    if (length <= size - sizeof length) extend_to(static_cast<std::int64_t>(sizeof length + length));
  }
  return head;
}

bool Mirror::add(const std::string& name) {
  if (files_.contains(name)) return true;
  const std::optional<RemoteFile> file = find(name);
  if (!file) return false;
  files_[name] = *file;
  const std::filesystem::path local = folder_ / name;
  write_file_atomically(local, head_of(name, file->size));
  resize_file(local, file->size);
  return true;
}

std::string Mirror::fetch(const std::string& name, std::int64_t start, std::int64_t size) const {
  return with_retries(text("{} bytes at {} of '{}/{}'", size, start, remote_.url, name), [&] {
    std::string bytes = remote_.read(name, start, size);
    if (std::ssize(bytes) < size) throw system_error("the read came back short, with {}", bytes.size());
    if (std::ssize(bytes) > size) throw system_error("{} came back, so the server ignores ranges", bytes.size());
    return bytes;
  });
}

void Mirror::read(const std::filesystem::path& local, std::int64_t start, std::span<std::byte> to) {
  const std::string name = local.filename();
  for (std::int64_t done = 0; done < std::ssize(to); done += longest_range) {
    const std::string bytes = fetch(name, start + done, std::min(longest_range, std::ssize(to) - done));
    std::memcpy(&to[done], bytes.data(), bytes.size());
    if (!is_loading_ || !files_.at(name).version.empty()) continue;
    const std::int64_t size = name.ends_with(".json") ? std::ssize(bytes) : std::min(std::ssize(bytes), sample_size);
    const std::scoped_lock lock(samples_mutex_);
    samples_.push_back({name, start + done, size, hash(std::string_view(bytes).substr(0, size))});
  }
}

// Where a server gives no version, the start of each range is read again.
void Mirror::check_unchanged() {
  const auto change = [&](const std::string& name) {
    return system_error("'{}/{}' has changed while it was loaded", remote_.url, name);
  };
  is_loading_ = false;
  for (const auto& [name, file] : files_) {
    if (find(name) != file) throw change(name);
  }
  for (const auto& [name, start, size, digest] : std::exchange(samples_, {})) {
    if (hash(fetch(name, start, size)) != digest) throw change(name);
  }
}

std::string Mirror::translated(std::string message) const {
  const std::string local = folder_.string();
  for (auto at = message.find(local); at != std::string::npos; at = message.find(local, at + remote_.url.size()))
    message.replace(at, local.size(), remote_.url);
  return message;
}

}  // namespace bitlathe::checkpoints
