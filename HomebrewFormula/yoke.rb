# The repository is its own tap, and this builds the clone that `brew tap` made. See docs/reference/building.md.
class Yoke < Formula
  desc "Runs language models that are too big for one computer"
  license "MIT"
  head "file://#{File.expand_path("..", __dir__)}", using: :git, branch: "main"

  depends_on "cmake" => :build
  depends_on "pkgconf" => :build
  depends_on "ggml"
  depends_on "giflib"
  depends_on "hwloc"
  depends_on "jpeg-turbo"
  depends_on "json-c"
  depends_on "libmicrohttpd"
  depends_on "libpng"
  depends_on "libsodium"
  depends_on "libyaml"
  depends_on "md4c"
  depends_on "openssl@3"
  depends_on "pcre2"
  depends_on "utf8proc"
  depends_on "webp"
  depends_on "xxhash"

  uses_from_macos "curl"
  uses_from_macos "libedit"

  def install
    # Otherwise Homebrew strips the -march flags of the kernels, among which yoke chooses at run time.
    ENV.runtime_cpu_detection
    system "cmake", "-S", ".", "-B", "build", *std_cmake_args
    system "cmake", "--build", "build"
    system "cmake", "--install", "build"
  end

  test do
    (testpath/"model/config.json").write <<~JSON
      {"model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128,
       "num_hidden_layers": 2, "num_attention_heads": 2, "rms_norm_eps": 1e-5, "max_position_embeddings": 128}
    JSON
    output = shell_output("#{bin}/yoke benchmark --model model --random-weights --device cpu -p 8 -g 8 --json")
    assert_operator JSON.parse(output)["generation_tps"], :>, 0
  end
end
