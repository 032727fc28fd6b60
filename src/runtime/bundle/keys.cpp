#include "runtime/bundle/keys.hpp"

#include <sodium.h>

#include <array>
#include <iterator>
#include <sstream>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/support/source.hpp"

namespace bitlathe::bundle {
namespace {

constexpr std::size_t largest_key_file = 1 << 16;

const unsigned char* in(std::string_view bytes) { return reinterpret_cast<const unsigned char*>(bytes.data()); }
unsigned char* out(std::string& bytes) { return reinterpret_cast<unsigned char*>(bytes.data()); }

void start_sodium() {
  static const int status = sodium_init();
  if (status < 0) throw system_error("libsodium cannot start");
}

std::string key_text(std::string_view kind, std::string_view bytes) {
  return text("bitlathe {} key 1\n{}\n", kind, hexadecimal(bytes));
}

std::string read_key(const std::filesystem::path& path, std::string_view kind) {
  std::istringstream stream(normalized(make_source(path, read_file(path, largest_key_file))->text));
  const std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
  const std::string name = path.string();
  if (words.size() < 4 || words[0] != "bitlathe" || words[2] != "key" || (words[1] != "public" && words[1] != "secret"))
    throw value_error("'{}' is no key; `bitlathe bundle keygen` makes a pair", name);
  if (words[1] != kind) throw value_error("'{}' is a {} key, but this needs the {} one", name, words[1], kind);
  if (words[3] != "1") throw value_error("'{}' is a key of another version than 1; it needs a newer bitlathe", name);
  const std::string digits = join(std::span(words).subspan(4), "");
  std::string key(key_size, '\0');
  if (digits.size() != 2 * key_size ||
      sodium_hex2bin(out(key), key.size(), digits.data(), digits.size(), nullptr, nullptr, nullptr) != 0)
    throw value_error("'{}' is damaged: a key has {} hexadecimal digits", name, 2 * key_size);
  return key;
}

struct KeyPair {
  explicit KeyPair(std::string_view seed) {
    start_sodium();
    crypto_sign_seed_keypair(out(open), out(secret), in(seed));
  }

  PublicKey open = std::string(crypto_sign_PUBLICKEYBYTES, '\0');
  std::string secret = std::string(crypto_sign_SECRETKEYBYTES, '\0');
};

}  // namespace

std::string hexadecimal(std::string_view bytes) {
  std::string digits(2 * bytes.size(), '\0');
  sodium_bin2hex(digits.data(), digits.size() + 1, in(bytes), bytes.size());
  return digits;
}

std::string digest(std::string_view bytes) {
  start_sodium();
  std::string result(crypto_generichash_BYTES, '\0');
  crypto_generichash(out(result), result.size(), in(bytes), bytes.size(), nullptr, 0);
  return hexadecimal(result);
}

PublicKey make_keys(const std::filesystem::path& path) {
  const std::filesystem::path public_path = path.string() + ".pub";
  for (const std::filesystem::path& file : {path, public_path}) {
    if (is_there(file)) throw value_error("'{}' is there already, and a key is never replaced", file.string());
  }
  start_sodium();
  std::string seed(crypto_sign_SEEDBYTES, '\0');
  randombytes_buf(seed.data(), seed.size());
  const KeyPair pair(seed);
  write_file_atomically(path, key_text("secret", seed), 0600);
  write_file_atomically(public_path, key_text("public", pair.open));
  return pair.open;
}

std::vector<PublicKey> read_public_keys(const std::vector<std::filesystem::path>& paths) {
  if (paths.empty()) throw value_error("the list of trusted keys is empty, so nothing could be trusted");
  std::vector<PublicKey> keys;
  keys.reserve(paths.size());
  for (const std::filesystem::path& path : paths) keys.push_back(read_key(path, "public"));
  return keys;
}

std::vector<PublicKey> trusted_keys() {
  const std::optional<std::string> list = security_setting("BITLATHE_TRUSTED_KEYS");
  if (!list) return {};
  std::vector<std::filesystem::path> paths;
  std::istringstream stream(*list);
  for (std::string path; std::getline(stream, path, ':');) {
    if (!path.empty()) paths.push_back(anchored(path));
  }
  try {
    return read_public_keys(paths);
  } catch (const Error& error) {
    throw value_error("BITLATHE_TRUSTED_KEYS: {}", error.what());
  }
}

std::string seal_of(std::string_view message, const std::filesystem::path& secret_key) {
  const KeyPair pair(read_key(secret_key, "secret"));
  std::string signature(crypto_sign_BYTES, '\0');
  crypto_sign_detached(out(signature), nullptr, in(message), message.size(), in(pair.secret));
  return pair.open + signature;
}

bool is_seal_of(std::string_view message, std::string_view seal) {
  start_sodium();
  return seal.size() == seal_size &&
         crypto_sign_verify_detached(in(seal.substr(key_size)), in(message), message.size(), in(seal)) == 0;
}

}  // namespace bitlathe::bundle
