# This repository is its own tap, and the formula builds the tap's copy of it. docs/install.md has the commands.
class Riffle < Formula
  desc "Local language model server that is quick on long prompts"
  license "MIT"
  head "file://#{File.expand_path("..", __dir__)}", using: :git, branch: "main"

  depends_on "cmake" => :build
  depends_on "glslang" => :build
  depends_on "pkgconf" => :build
  depends_on "vulkan-headers" => :build
  depends_on "jansson"
  depends_on "jpeg-turbo"
  depends_on "libedit"
  depends_on "libmicrohttpd"
  depends_on "libpng"
  depends_on "openssl@3"
  depends_on "pcre2"
  depends_on "uchardet"
  depends_on "utf8proc"
  depends_on "webp"
  depends_on "xxhash"

  uses_from_macos "curl"
  uses_from_macos "zlib"

  def install
    system "cmake", "-S", ".", "-B", "build", *std_cmake_args
    system "cmake", "--build", "build"
    system "cmake", "--install", "build"
    bash_completion.install share/"bash-completion/completions/riffle"
  end

  def caveats
    <<~TEXT
      To read PDFs: brew install poppler
      To use the GPU through Vulkan: brew install molten-vk vulkan-loader
    TEXT
  end

  service do
    run [opt_bin/"riffle", "serve"]
    environment_variables PATH: std_service_path_env
    log_path var/"log/riffle.log"
    error_log_path var/"log/riffle.log"
  end

  test do
    assert_match "absent.gguf", shell_output("#{bin}/riffle ask --model ./absent.gguf hello 2>&1", 1)
  end
end
