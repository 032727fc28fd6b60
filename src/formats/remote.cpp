#include "formats/remote.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "formats/gguf.hpp"
#include "formats/settings.hpp"
#include "support/environment.hpp"
#include "support/error.hpp"
#include "support/files.hpp"

namespace bitlathe::formats {
namespace {

constexpr int most_attempts = 4;
constexpr std::int64_t longest_range = 8 << 20;
constexpr std::int64_t largest_head = 128 << 20;
constexpr std::int64_t first_guess = 1 << 16;  // of a GGUF header's size, which nothing states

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
      std::this_thread::sleep_for(std::chrono::milliseconds(25 << 2 * (attempt - 1)));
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
  for (const char* settings :
       {"config.json", "generation_config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json"})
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
std::string Mirror::head_of(const std::string& name, std::int64_t size) const {
  std::string head;
  const auto extend_to = [&](std::int64_t end) {
    if (end > largest_head)
      throw value_error("'{}/{}' has more than {} bytes of settings or header", remote_.url, name, largest_head);
    const std::int64_t start = std::ssize(head);
    head.resize(end);
    read(name, start, std::as_writable_bytes(std::span(head)).subspan(start));
  };
  std::uint64_t length = 0;
  if (is_named_gguf(name)) {
    for (length = 1; length > 0 && std::cmp_less_equal(length, size);
         length = gguf_header_needs(std::as_bytes(std::span(head)))) {
      const std::int64_t guess = std::min({std::max(2 * std::ssize(head), first_guess), size, largest_head});
      extend_to(std::max(guess, static_cast<std::int64_t>(length)));
    }
  } else if (name.ends_with(".json") || std::cmp_less(size, sizeof length)) {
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

void Mirror::read(const std::filesystem::path& local, std::int64_t start, std::span<std::byte> to) const {
  const std::string name = local.filename();
  for (std::int64_t done = 0; done < std::ssize(to); done += longest_range) {
    const std::int64_t size = std::min(longest_range, std::ssize(to) - done);
    with_retries(text("{} bytes at {} of '{}/{}'", size, start + done, remote_.url, name), [&] {
      const std::string bytes = remote_.read(name, start + done, size);
      if (std::ssize(bytes) < size) throw system_error("the read came back short, with {}", bytes.size());
      if (std::ssize(bytes) > size) throw system_error("{} came back, so the server ignores ranges", bytes.size());
      std::memcpy(&to[done], bytes.data(), size);
    });
  }
}

void Mirror::check_unchanged() const {
  for (const auto& [name, file] : files_) {
    if (find(name) != file) throw system_error("'{}/{}' has changed while it was loaded", remote_.url, name);
  }
}

std::string Mirror::translated(std::string message) const {
  const std::string local = folder_.string();
  for (auto at = message.find(local); at != std::string::npos; at = message.find(local, at + remote_.url.size()))
    message.replace(at, local.size(), remote_.url);
  return message;
}

}  // namespace bitlathe::formats
