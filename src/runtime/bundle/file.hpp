// A bundle's file, at version 1:
//
//   head       "bitlathe bundle 1\n", the manifest's size as 16 hexadecimal digits, and its digest
//   manifest   JSON in a zstd frame. It lists the contents, and each chunk with its size, its digest and its blobs
//   chunks     a zstd frame each, of blobs one after another. A blob is known by its digest
//   seals      of the head; any number
//
// So a seal covers the head, the head the manifest, and the manifest every other byte.
#pragma once

#include <compare>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/support/input_file.hpp"
#include "runtime/bundle/keys.hpp"

namespace bitlathe::bundle {

struct Entry {
  std::string target;
  bool is_portable = false;
  std::string name;     // for the library's, after its module and a dot
  std::string request;  // the digest of its key, if the kernel is the library's
  std::string source;   // that of the generated text
  std::string code;     // that of the binary

  auto operator<=>(const Entry&) const = default;
};

struct Contents {
  std::set<Entry> kernels;
  std::set<std::pair<std::string, std::string>> choices;  // a target with a weight and a segment of M, and a plan
  std::map<std::string, std::string> files;               // the sources of kernels and the parts of models, as digests

  [[nodiscard]] std::set<std::string> targets() const;
};

// Whether the file starts as a bundle does.
bool is_bundle(const InputFile& file);

class File {
 public:
  static constexpr std::size_t largest = std::size_t{16} << 30;  // on disk, and unpacked

  // Checks every byte, and keeps them: nothing is read from the file again. If `trusted` has keys, one must have
  // signed.
  File(std::string name, std::string bytes, const std::vector<PublicKey>& trusted = {});
  explicit File(const std::filesystem::path& path, const std::vector<PublicKey>& trusted = {});
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() = default;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Contents& contents() const { return contents_; }
  [[nodiscard]] std::string_view head() const;
  [[nodiscard]] std::vector<PublicKey> signers() const;
  void require_signer(const std::vector<PublicKey>& trusted) const;

  [[nodiscard]] std::string blob(const std::string& hash) const;

  // The file's bytes with that key's seal.
  [[nodiscard]] std::string signed_by(const std::filesystem::path& secret_key) const;

 private:
  struct Place {
    std::string_view chunk;
    std::size_t chunk_size;  // unpacked, as are these
    std::size_t start;
    std::size_t size;
  };

  void read_manifest(std::string_view manifest, std::string_view rest);
  [[nodiscard]] std::string unpacked(std::string_view frame, std::size_t size) const;
  [[noreturn]] void refuse(std::string_view fault) const;

  std::string name_;
  std::string bytes_;
  Contents contents_;
  std::map<std::string, Place> places_;
  std::string_view seals_;
};

// A bundle in the making. Equal contents give equal bytes, in whatever order they came.
class Draft {
 public:
  void add_kernel(Entry entry, std::string code);
  void add_file(const std::string& name, std::string bytes);  // throws if that name has other bytes
  void add(const File& file);

  [[nodiscard]] std::string bytes() const;

  Contents contents;

 private:
  std::map<std::string, std::string> blobs_;
};

// A head for a manifest's text, and the two with the chunks.
std::string with_head(std::string_view manifest, std::string_view chunks);

}  // namespace bitlathe::bundle
