#include "os/windows/win32.h"

#include <errno.h>
#include <sddl.h>
#include <wchar.h>

#include "base/macros.h"
#include "os/thread.h"

bool rf_win32_fail(void)
{
    static const struct {
        int posix;
        DWORD windows[6];
    } errors[] = {
        {ENOENT,
         {ERROR_FILE_NOT_FOUND, ERROR_PATH_NOT_FOUND, ERROR_INVALID_NAME, ERROR_INVALID_DRIVE, ERROR_BAD_NETPATH,
          ERROR_BAD_PATHNAME}},
        {ENOENT, {ERROR_BAD_NET_NAME, ERROR_NOT_READY}}, /* a missing share; a drive without a disk */
        {ENOEXEC, {ERROR_BAD_EXE_FORMAT, ERROR_EXE_MACHINE_TYPE_MISMATCH}},
        {EACCES, {ERROR_ACCESS_DENIED, ERROR_PRIVILEGE_NOT_HELD, ERROR_WRITE_PROTECT, ERROR_DELETE_PENDING}},
        {EBUSY, {ERROR_SHARING_VIOLATION, ERROR_USER_MAPPED_FILE}},
        {EEXIST, {ERROR_FILE_EXISTS, ERROR_ALREADY_EXISTS}},
        {ENOTDIR, {ERROR_DIRECTORY}},
        {ENOTEMPTY, {ERROR_DIR_NOT_EMPTY}},
        {ENOSPC, {ERROR_DISK_FULL, ERROR_HANDLE_DISK_FULL, ERROR_DISK_QUOTA_EXCEEDED}},
        {EFBIG, {ERROR_FILE_TOO_LARGE}},
        {ENOMEM, {ERROR_NOT_ENOUGH_MEMORY, ERROR_OUTOFMEMORY, ERROR_COMMITMENT_LIMIT, ERROR_NO_SYSTEM_RESOURCES}},
        {EMFILE, {ERROR_TOO_MANY_OPEN_FILES}},
        {EWOULDBLOCK, {ERROR_LOCK_VIOLATION}},
        {ENAMETOOLONG, {ERROR_FILENAME_EXCED_RANGE, ERROR_INSUFFICIENT_BUFFER}},
        {EILSEQ, {ERROR_NO_UNICODE_TRANSLATION}},
        {ELOOP, {ERROR_CANT_RESOLVE_FILENAME}},
        {EPIPE, {ERROR_BROKEN_PIPE, ERROR_NO_DATA}},
        {EINTR, {ERROR_OPERATION_ABORTED}},
        {EXDEV, {ERROR_NOT_SAME_DEVICE}},
        {EBADF, {ERROR_INVALID_HANDLE}},
    };
    DWORD error = GetLastError();
    errno = EIO;
    for (size_t i = 0; error && i < RF_COUNT(errors); i++)
        for (size_t j = 0; j < RF_COUNT(errors[i].windows); j++)
            if (errors[i].windows[j] == error)
                errno = errors[i].posix;
    return false;
}

wchar_t *rf_wide_new(rf_str text)
{
    wchar_t *wide = calloc(text.n + 1, sizeof *wide); /* UTF-16 never has more units than UTF-8 */
    if (wide)
        MultiByteToWideChar(CP_UTF8, 0, text.p, (int)text.n, wide, (int)text.n);
    return wide;
}

void rf_buf_put_wide(rf_buf *out, const wchar_t *text, size_t n_units)
{
    for (size_t at = 0, n; at < n_units; at += n) {
        char bytes[4];
        n = at + 1 < n_units && IS_SURROGATE_PAIR(text[at], text[at + 1]) ? 2 : 1;
        rf_buf_append(out, bytes, WideCharToMultiByte(CP_UTF8, 0, text + at, (int)n, bytes, sizeof bytes, NULL, NULL));
    }
}

bool rf_wide_path_of(rf_wide_path *wide, const char *path)
{
    enum { MAX_PLAIN_UNITS = MAX_PATH - 20 };
    wchar_t given[RF_MAX_PATH], full[RF_MAX_PATH];
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, given, RF_MAX_PATH))
        return rf_win32_fail();
    DWORD n = GetFullPathNameW(given, RF_MAX_PATH, full, NULL);
    if (!n || n >= RF_MAX_PATH) {
        errno = n ? ENAMETOOLONG : ENOENT;
        return false;
    }
    bool is_share = full[0] == L'\\';
    if (n < MAX_PLAIN_UNITS || (is_share && (full[2] == L'?' || full[2] == L'.'))) {
        wcscpy(wide->text, full);
    } else {
        wcscpy(wide->text, is_share ? L"\\\\?\\UNC" : L"\\\\?\\");
        wcscat(wide->text, full + is_share);
    }
    return true;
}

static SECURITY_ATTRIBUTES private_access = {.nLength = sizeof private_access};

static void make_private_access(void)
{
    union {
        TOKEN_USER token;
        char bytes[sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE];
    } user;
    HANDLE token;
    DWORD n_bytes;
    char *sid, list[256];
    if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token))
        return;
    if (GetTokenInformation(token, TokenUser, &user, sizeof user, &n_bytes) &&
        ConvertSidToStringSidA(user.token.User.Sid, &sid)) {
        /* P: nothing is inherited from the parent. FA: full access. SY: the system. */
        snprintf(list, sizeof list, "D:P(A;OICI;FA;;;%s)(A;OICI;FA;;;SY)", sid);
        ConvertStringSecurityDescriptorToSecurityDescriptorA(list, SDDL_REVISION_1,
                                                             &private_access.lpSecurityDescriptor, NULL);
        LocalFree(sid);
    }
    CloseHandle(token);
}

SECURITY_ATTRIBUTES *rf_private_access(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_private_access);
    if (private_access.lpSecurityDescriptor)
        return &private_access;
    errno = EACCES;
    return NULL;
}

/* Symbolic links and junctions are links. Other reparse points, such as OneDrive's files, are not. */
static rf_file_kind kind_of(HANDLE file, DWORD attributes)
{
    FILE_ATTRIBUTE_TAG_INFO tag;
    if (attributes & FILE_ATTRIBUTE_REPARSE_POINT &&
        GetFileInformationByHandleEx(file, FileAttributeTagInfo, &tag, sizeof tag) &&
        IsReparseTagNameSurrogate(tag.ReparseTag))
        return RF_FILE_LINK;
    return attributes & FILE_ATTRIBUTE_DIRECTORY ? RF_FILE_FOLDER : RF_FILE_REGULAR;
}

static int64_t join_halves(DWORD high, DWORD low)
{
    return (int64_t)((uint64_t)high << 32 | low);
}

/* On ReFS, as in a Dev Drive, only the id of 128 bits is unique. Elsewhere its high half is 0, or it is not offered. */
static uint64_t inode_of(HANDLE file, const BY_HANDLE_FILE_INFORMATION *facts)
{
    FILE_ID_INFO id;
    uint64_t halves[2];
    if (!GetFileInformationByHandleEx(file, FileIdInfo, &id, sizeof id))
        return join_halves(facts->nFileIndexHigh, facts->nFileIndexLow);
    memcpy(halves, &id.FileId, sizeof halves);
    return halves[0] ^ halves[1] * 0x9E3779B97F4A7C15u;
}

bool rf_handle_info(HANDLE file, rf_file_info *info)
{
    BY_HANDLE_FILE_INFORMATION facts;
    *info = (rf_file_info){.kind = RF_FILE_SPECIAL};
    if (GetFileType(file) != FILE_TYPE_DISK)
        return true;
    if (!GetFileInformationByHandle(file, &facts))
        return rf_win32_fail();
    FILETIME written = facts.ftLastWriteTime;
    int64_t ticks = join_halves(written.dwHighDateTime, written.dwLowDateTime) - RF_UNIX_EPOCH_TICKS;
    *info = (rf_file_info){
        .kind = kind_of(file, facts.dwFileAttributes),
        .id = {facts.dwVolumeSerialNumber, inode_of(file, &facts)},
        .n_bytes = join_halves(facts.nFileSizeHigh, facts.nFileSizeLow),
        .modified_s = ticks / RF_TICKS_PER_S,
        .modified_ns = ticks % RF_TICKS_PER_S * 100,
    };
    return true;
}
