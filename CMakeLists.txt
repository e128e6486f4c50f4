cmake_minimum_required(VERSION 3.20)
project(yoke VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Runs language models that are too big for one computer")

include(CheckIncludeFile)
include(CMakeDependentOption)
include(GNUInstallDirs)
include(cmake/embed.cmake)

option(YOKE_TESTS "Build the unit tests, test tools and examples" OFF)
# Only with the tests, so that a newer compiler's warning never stops a user's build.
cmake_dependent_option(YOKE_WERROR "Treat warnings as errors" ON YOKE_TESTS OFF)
set(YOKE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE _DARWIN_C_SOURCE YOKE_VERSION="${PROJECT_VERSION}")
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
if(YOKE_WERROR)
  add_compile_options(-Werror)
endif()
# The compiler must not fuse or reorder float arithmetic: equal questions get equal bits. Nothing
# reads errno or the exception flags after arithmetic, and saying so lets plain loops vectorise.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-trapping-math)
if(YOKE_SANITIZE)
  add_compile_options(-fsanitize=${YOKE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -O1)
  add_link_options(-fsanitize=${YOKE_SANITIZE})
  set_source_files_properties(src/server/http.c PROPERTIES COMPILE_DEFINITIONS YOKE_SANITIZED)
endif()
if(YOKE_SANITIZE MATCHES address)
  set_source_files_properties(src/base/memory.c PROPERTIES COMPILE_DEFINITIONS YOKE_ADDRESS_SANITIZER)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
# Apple's SDK has libcurl and libedit, but nothing that tells pkg-config so.
if(APPLE)
  set(system_libraries curl iconv)
  set(edit_library edit)
else()
  set(curl_module libcurl)
  set(edit_module libedit)
endif()
pkg_check_modules(libraries REQUIRED IMPORTED_TARGET
                  json-c>=0.16 libpcre2-8>=10.40 libutf8proc ${curl_module} libsodium libssl>=3 libcrypto libxxhash>=0.8 hwloc
                  libjpeg libpng>=1.6.31 libwebpdemux libwebp)
pkg_check_modules(program_libraries REQUIRED IMPORTED_TARGET ${edit_module} libmicrohttpd>=0.9.71 md4c-html yaml-0.1)
# Some systems have no pkg-config file for giflib.
find_package(GIF 5.1 REQUIRED)
target_link_libraries(PkgConfig::libraries INTERFACE ${system_libraries} GIF::GIF)
target_link_libraries(PkgConfig::program_libraries INTERFACE ${edit_library})

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
file(GLOB program_sources CONFIGURE_DEPENDS src/cli/*.c src/server/*.c)
list(REMOVE_ITEM library_sources ${program_sources})

if(APPLE)
  list(FILTER library_sources EXCLUDE REGEX "/src/base/system_linux\\.c")
else()
  list(FILTER library_sources EXCLUDE REGEX "/src/base/system_macos\\.c")
endif()

# The verbs library and Open MPI are loaded at run time. Verbs still need their header, for its inline calls.
check_include_file(infiniband/verbs.h YOKE_VERBS)
if(YOKE_VERBS)
  add_compile_definitions(YOKE_VERBS)
else()
  message(WARNING "Building without RDMA, since there is no infiniband/verbs.h")
  list(FILTER library_sources EXCLUDE REGEX "/src/comm/rdma/(port|link|proxy|proxy_pool|queue_pairs|reassembly|retransmit)\\.c")
  unset(YOKE_VERBS CACHE) # look again next time
endif()

include(cmake/ggml.cmake)

# Only the kernel files may use newer instructions: the program picks among them as it starts.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(processor x86)
  set(avx2 -mavx2 -mbmi -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
  set(avx_vnni ${avx2} -mavxvnni)
  set(avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(processor arm)
  # GCC orders instructions before it assigns registers, and so spills sums that would fit.
  set(neon $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  set(neon_dotprod ${neon} -march=armv8.2-a+dotprod)
  set(neon_i8mm ${neon} -march=armv8.2-a+dotprod+i8mm)
  set(neon_bf16 ${neon} -march=armv8.2-a+bf16)
endif()
list(FILTER library_sources EXCLUDE REGEX "/src/device/cpu/(x86|arm)/")
if(processor)
  file(GLOB kernel_sources CONFIGURE_DEPENDS src/device/cpu/${processor}/*.c)
  list(APPEND library_sources ${kernel_sources})
endif()
foreach(source ${kernel_sources})
  get_filename_component(set ${source} NAME_WE)
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${${set}}")
endforeach()

# The GPU kernels are compiled at run time, from their text.
file(GLOB gpu_kernels CONFIGURE_DEPENDS src/device/gpu/kernels/*.h src/device/gpu/*/*_prelude.h src/device/gpu/*/*_abi.h
     src/weights/superblock_*.h src/weights/iq_codebooks.h)
embed(${PROJECT_BINARY_DIR}/gpu_kernels.c device/gpu/embedded.h ${gpu_kernels})
list(APPEND library_sources ${PROJECT_BINARY_DIR}/gpu_kernels.c)

# Compiled once: the shared library exports include/yoke alone, while the program and the tests
# link the archive and reach every module.
add_library(yoke_objects OBJECT ${library_sources})
target_include_directories(yoke_objects PUBLIC include src)
target_include_directories(yoke_objects SYSTEM PUBLIC ${ggml_headers})
target_link_libraries(yoke_objects PUBLIC PkgConfig::libraries Threads::Threads m ${CMAKE_DL_LIBS})
add_library(yoke_internal STATIC)
target_link_libraries(yoke_internal PUBLIC yoke_objects)

add_library(yoke SHARED)
target_link_libraries(yoke PRIVATE yoke_objects)
target_include_directories(yoke INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(yoke PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

file(GLOB page_files CONFIGURE_DEPENDS src/server/page/*)
embed(${PROJECT_BINARY_DIR}/page_files.c server/page.h ${page_files})
add_executable(yoke_program ${program_sources} ${PROJECT_BINARY_DIR}/page_files.c)
target_link_libraries(yoke_program PRIVATE yoke_internal PkgConfig::program_libraries)
set_target_properties(yoke_program PROPERTIES OUTPUT_NAME yoke)

# ASan's check of scopes keeps the kernels' sums out of registers, which makes a model five times as slow. The unit
# tests run every kernel with it, and the program gets copies without it.
if(YOKE_SANITIZE MATCHES address AND kernel_sources)
  add_library(program_kernels OBJECT ${kernel_sources})
  target_compile_options(program_kernels PRIVATE -O2 -fno-sanitize-address-use-after-scope)
  target_link_libraries(program_kernels PRIVATE yoke_internal)
  target_sources(yoke_program PRIVATE $<TARGET_OBJECTS:program_kernels>)
endif()

if(YOKE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  get_directory_property(units DIRECTORY tests BUILDSYSTEM_TARGETS)
  set(threaded ${units})
  list(FILTER threaded INCLUDE REGEX "_tool_|_test_pool|^comm_|^verbs_shim")
  add_custom_target(race_tests DEPENDS yoke_program ${threaded})
  list(FILTER units INCLUDE REGEX "_test_")
  add_custom_target(unit_tests DEPENDS ${units})
  list(FILTER units INCLUDE REGEX "^device_test_(kernels|ggml|gpu_)")
  add_custom_target(machine_checks DEPENDS yoke_program device_tool_collective_latency ${units})

  file(GLOB examples CONFIGURE_DEPENDS examples/*.c)
  foreach(source ${examples})
    get_filename_component(name ${source} NAME_WE)
    add_executable(example_${name} ${source})
    target_link_libraries(example_${name} PRIVATE yoke m)
    set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY examples)
  endforeach()
endif()

include(cmake/install.cmake)

# What `make` and a wheel build. To Ninja, `yoke` alone names the program's file, not the library's target.
add_custom_target(yoke_installed)
add_dependencies(yoke_installed yoke yoke_program)
