#include "runtime/bundle/file.hpp"

#include <zstd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/support/integers.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::bundle {
namespace {

using nlohmann::json;

constexpr std::string_view magic = "bitlathe bundle ";
constexpr std::string_view version = "1\n";
constexpr std::size_t size_digits = 16;
constexpr std::size_t digest_digits = 64;
constexpr std::size_t head_size = magic.size() + version.size() + size_digits + digest_digits;
constexpr std::size_t largest_manifest = 64 << 20;
constexpr std::size_t most_seals = 64;

// Kernels that are alike shrink each other, and a chunk of this size is unpacked in a millisecond.
constexpr std::size_t usual_chunk = 1 << 20;

// A model's weights would take long at the higher level, and gain nothing.
std::string packed(std::string_view bytes) {
  std::string frame(ZSTD_compressBound(bytes.size()), '\0');
  const std::size_t size =
      ZSTD_compress(frame.data(), frame.size(), bytes.data(), bytes.size(), bytes.size() > 4 * usual_chunk ? 3 : 19);
  if (ZSTD_isError(size) != 0) throw system_error("zstd: {}", ZSTD_getErrorName(size));
  frame.resize(size);
  return frame;
}

void check_magic(const std::string& name, std::string_view start) {
  if (!start.starts_with(magic)) throw value_error("'{}' is no bundle", name);
}

}  // namespace

std::set<std::string> Contents::targets() const {
  std::set<std::string> names;
  for (const Entry& entry : kernels) names.insert(entry.target);
  return names;
}

File::File(const std::filesystem::path& path, const std::vector<PublicKey>& trusted)
    : File(path.string(), read_file(path, largest, std::bind_front(check_magic, path.string())), trusted) {}

File::File(std::string name, std::string bytes, const std::vector<PublicKey>& trusted)
    : name_(std::move(name)), bytes_(std::move(bytes)) {
  const std::string_view all = bytes_;
  check_magic(name_, all);
  if (all.size() < head_size) refuse("it is cut short");
  if (!all.substr(magic.size()).starts_with(version))
    throw value_error("'{}' is a bundle of another version than 1; it is damaged, or needs a newer bitlathe", name_);
  const std::size_t size = parse_integer(all.substr(magic.size() + version.size(), size_digits), 16).value_or(-1);
  if (size > all.size() - head_size) refuse("it is cut short");
  const std::string_view frame = all.substr(head_size, size);
  if (!head().starts_with(text("{}{}{:016x}{}", magic, version, size, digest(frame))))
    refuse("its manifest has changed");

  // Nothing is parsed for a stranger: with trusted keys, the last seals are looked at first.
  for (std::size_t count = 1; !trusted.empty(); ++count) {
    if (count > most_seals || count * seal_size > all.size() - head_size - size) {
      throw value_error("'{}' is not signed by a trusted key, or has been cut or changed since", name_);
    }
    const std::string_view seal = all.substr(all.size() - count * seal_size, seal_size);
    if (std::ranges::count(trusted, seal.substr(0, key_size)) > 0 && is_seal_of(head(), seal)) break;
  }
  const auto manifest_size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (manifest_size > largest_manifest) refuse(text("its manifest is no frame of up to {} bytes", largest_manifest));
  try {
    read_manifest(unpacked(frame, manifest_size), all.substr(head_size + size));
  } catch (const json::exception& error) {
    refuse(error.what());
  }
  if (seals_.size() % seal_size != 0 || seals_.size() > most_seals * seal_size)
    refuse("its end is no list of signatures");
  for (std::size_t at = 0; at < seals_.size(); at += seal_size) {
    if (!is_seal_of(head(), seals_.substr(at, seal_size))) refuse("a signature is wrong");
  }
}

void File::read_manifest(std::string_view manifest, std::string_view rest) {
  const json root = json::parse(manifest, [&](int depth, json::parse_event_t, json&) {
    if (depth > 8) refuse("its manifest nests too deep");
    return true;
  });
  std::size_t total = 0;
  for (const json& chunk : root.at("chunks")) {
    const auto size = chunk.at("size").get<std::size_t>();
    if (size > rest.size()) refuse("it is cut short");
    if (digest(rest.substr(0, size)) != chunk.at("digest").get<std::string>()) refuse("a chunk has changed");
    const auto blobs = chunk.at("blobs").get<std::vector<std::pair<std::string, std::size_t>>>();
    const std::size_t first = total;
    for (const auto& blob : blobs) {
      total += std::min(blob.second, largest + 1);
      if (total > largest) refuse(text("it holds over {} bytes", largest));
    }
    for (std::size_t start = 0; const auto& [hash, length] : blobs)
      places_[hash] = {rest.substr(0, size), total - first, std::exchange(start, start + length), length};
    rest.remove_prefix(size);
  }
  seals_ = rest;
  for (const json& one : root.at("kernels")) {
    contents_.kernels.insert(
        {one.at("target"), one.at("portable"), one.at("name"), one.at("request"), one.at("source"), one.at("code")});
  }
  root.at("choices").get_to(contents_.choices);
  root.at("files").get_to(contents_.files);
  const auto is_missing = [&](const std::string& hash) { return !places_.contains(hash); };
  if (std::ranges::any_of(contents_.kernels, is_missing, &Entry::code) ||
      std::ranges::any_of(contents_.files, [&](const auto& file) { return is_missing(file.second); }))
    refuse("its manifest names what it does not hold");
}

void File::refuse(std::string_view fault) const { throw value_error("the bundle '{}' is damaged: {}", name_, fault); }

// A block of a frame takes at least 4 bytes for up to 128 KB, so a small file cannot ask for all memory at once.
std::string File::unpacked(std::string_view frame, std::size_t size) const {
  if (ZSTD_getFrameContentSize(frame.data(), frame.size()) != size || size / (32 << 10) > frame.size())
    refuse("a frame has another size than it should");
  std::string bytes(size, '\0');
  if (ZSTD_decompress(bytes.data(), size, frame.data(), frame.size()) != size) refuse("a frame cannot be unpacked");
  return bytes;
}

std::string_view File::head() const { return std::string_view(bytes_).substr(0, head_size); }

std::vector<PublicKey> File::signers() const {
  std::vector<PublicKey> keys;
  for (std::size_t at = 0; at < seals_.size(); at += seal_size) keys.emplace_back(seals_.substr(at, key_size));
  return keys;
}

void File::require_signer(const std::vector<PublicKey>& trusted) const {
  const std::vector<PublicKey> keys = signers();
  if (!trusted.empty() && std::ranges::find_first_of(keys, trusted) == keys.end())
    throw value_error("'{}' is not signed by a trusted key", name_);
}

std::string File::blob(const std::string& hash) const {
  const Place& place = places_.at(hash);
  std::string bytes = unpacked(place.chunk, place.chunk_size);
  bytes.resize(place.start + place.size);
  bytes.erase(0, place.start);
  if (digest(bytes) != hash) refuse("a blob is not what its manifest says");
  return bytes;
}

std::string File::signed_by(const std::filesystem::path& secret_key) const {
  std::set<std::string> seals{seal_of(head(), secret_key)};
  for (std::size_t at = 0; at < seals_.size(); at += seal_size) seals.emplace(seals_.substr(at, seal_size));
  if (seals.size() > most_seals) throw value_error("a bundle can have up to {} signatures", most_seals);
  return bytes_.substr(0, bytes_.size() - seals_.size()) + join(seals, "", std::identity());
}

bool is_bundle(const InputFile& file) { return file.head(magic.size()) == magic; }

void Draft::add_kernel(Entry entry, std::string code) {
  entry.code = digest(code);
  blobs_[entry.code] = std::move(code);
  contents.kernels.insert(std::move(entry));
}

void Draft::add_file(const std::string& name, std::string bytes) {
  const std::string hash = digest(bytes);
  if (contents.files.try_emplace(name, hash).first->second != hash)
    throw value_error("one bundle cannot hold two different things as '{}'", name);
  blobs_[hash] = std::move(bytes);
}

void Draft::add(const File& file) {
  for (const Entry& entry : file.contents().kernels) add_kernel(entry, file.blob(entry.code));
  for (const auto& [name, hash] : file.contents().files) add_file(name, file.blob(hash));
  contents.choices.insert(file.contents().choices.begin(), file.contents().choices.end());
}

std::string Draft::bytes() const {
  json manifest{
      {"chunks", json::array()}, {"kernels", json::array()}, {"choices", contents.choices}, {"files", contents.files}};
  std::vector<std::string> chunks;
  std::set<std::string> placed;
  std::size_t total = 0;
  const auto place = [&](const std::string& hash) {
    if (!placed.insert(hash).second) return;
    const std::string& blob = blobs_.at(hash);
    total += blob.size();
    if (total > File::largest) throw value_error("a bundle holds up to {} bytes", File::largest);
    if (chunks.empty() || chunks.back().size() + blob.size() > usual_chunk) chunks.emplace_back();
    chunks.back() += blob;
    manifest["chunks"][chunks.size() - 1]["blobs"].push_back({hash, blob.size()});
  };
  for (const auto& [target, is_portable, name, request, source, code] : contents.kernels) {
    manifest["kernels"].push_back({{"target", target},
                                   {"portable", is_portable},
                                   {"name", name},
                                   {"request", request},
                                   {"source", source},
                                   {"code", code}});
    place(code);
  }
  for (const auto& file : contents.files) place(file.second);
  cpu::parallel_for(std::ssize(chunks), [&](std::int64_t i) { chunks[i] = packed(chunks[i]); });
  for (std::size_t i = 0; i < chunks.size(); ++i)
    manifest["chunks"][i].update({{"size", chunks[i].size()}, {"digest", digest(chunks[i])}});
  return with_head(manifest.dump(-1, ' ', false, json::error_handler_t::replace), join(chunks, ""));
}

std::string with_head(std::string_view manifest, std::string_view chunks) {
  if (manifest.size() > largest_manifest) throw value_error("a bundle's manifest has up to {} bytes", largest_manifest);
  const std::string frame = packed(manifest);
  return text("{}{}{:016x}{}{}{}", magic, version, frame.size(), digest(frame), frame, chunks);
}

}  // namespace bitlathe::bundle
