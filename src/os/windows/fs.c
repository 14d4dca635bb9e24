#include "os/fs.h"

#include <errno.h>
#include <wchar.h>

#include "os/random.h"
#include "os/windows/win32.h"

/* Opens a file or a folder. On failure: NULL, with errno set. */
static HANDLE open_entry(const char *path, DWORD access, DWORD flags)
{
    rf_wide_path wide;
    if (!rf_wide_path_of(&wide, path))
        return NULL;
    HANDLE file =
        CreateFileW(wide.text, access, RF_SHARE_ALL, NULL, OPEN_EXISTING, flags | FILE_FLAG_BACKUP_SEMANTICS, NULL);
    if (file != INVALID_HANDLE_VALUE)
        return file;
    rf_win32_fail();
    return NULL;
}

static bool describe(const char *path, DWORD flags, rf_file_info *info)
{
    HANDLE file = open_entry(path, FILE_READ_ATTRIBUTES, flags);
    if (!file)
        return false;
    bool ok = rf_handle_info(file, info);
    CloseHandle(file);
    return ok;
}

bool rf_fs_info(const char *path, rf_file_info *info)
{
    return describe(path, 0, info);
}

bool rf_fs_own_info(const char *path, rf_file_info *info)
{
    return describe(path, FILE_FLAG_OPEN_REPARSE_POINT, info);
}

bool rf_fs_is_readable(const char *path)
{
    HANDLE file = open_entry(path, FILE_READ_DATA, 0);
    return file && CloseHandle(file);
}

/* riffle's access list has two entries, and inherits none. */
bool rf_fs_is_private_folder(const char *path)
{
    rf_wide_path wide;
    union {
        SECURITY_DESCRIPTOR descriptor;
        char bytes[512];
    } found;
    DWORD n_bytes;
    BOOL has_list, is_default;
    ACL *list;
    return rf_wide_path_of(&wide, path) &&
           GetFileSecurityW(wide.text, DACL_SECURITY_INFORMATION, &found, sizeof found, &n_bytes) &&
           GetSecurityDescriptorDacl(&found, &has_list, &list, &is_default) && has_list && list && list->AceCount == 2;
}

static void replace_all(char *text, char old, char replacement)
{
    for (char *at = strchr(text, old); at; at = strchr(at + 1, old))
        *at = replacement;
}

bool rf_fs_real_path(const char *path, rf_path *real)
{
    rf_wide_path wide;
    HANDLE file = open_entry(path, FILE_READ_ATTRIBUTES, 0);
    if (!file)
        return false;
    DWORD n = GetFinalPathNameByHandleW(file, wide.text, RF_MAX_PATH, VOLUME_NAME_DOS);
    CloseHandle(file);
    if ((!n || n >= RF_MAX_PATH) && !rf_wide_path_of(&wide, path)) /* some virtual drives cannot tell */
        return false;
    wchar_t *start = wide.text;
    if (wcsncmp(start, L"\\\\?\\UNC\\", 8) == 0) {
        start += 6;
        *start = L'\\';
    } else if (wcsncmp(start, L"\\\\?\\", 4) == 0) {
        start += 4;
    }
    if (!WideCharToMultiByte(CP_UTF8, 0, start, -1, real->text, sizeof real->text, NULL, NULL))
        return rf_win32_fail();
    replace_all(real->text, '\\', '/');
    return true;
}

/* This gives the last target of a chain of links, and fails for a link to nothing. */
bool rf_fs_read_link(const char *path, rf_path *target)
{
    rf_file_info info;
    if (!rf_fs_own_info(path, &info))
        return false;
    errno = EINVAL;
    return info.kind == RF_FILE_LINK && rf_fs_real_path(path, target);
}

bool rf_fs_space(const char *path, uint64_t *total_bytes, uint64_t *free_bytes)
{
    rf_wide_path wide;
    ULARGE_INTEGER available, total;
    char folder[RF_MAX_PATH + 1];
    snprintf(folder, sizeof folder, "%s/", path); /* a network path must end with a separator */
    if (!rf_wide_path_of(&wide, folder))
        return false;
    if (!GetDiskFreeSpaceExW(wide.text, &available, &total, NULL))
        return rf_win32_fail();
    *total_bytes = total.QuadPart;
    *free_bytes = available.QuadPart;
    return true;
}

bool rf_fs_each_name(const char *folder, bool (*visit)(void *context, const char *name), void *context)
{
    char text[RF_MAX_PATH + 2];
    rf_wide_path pattern;
    WIN32_FIND_DATAW entry;
    snprintf(text, sizeof text, "%s/*", folder);
    if (!rf_wide_path_of(&pattern, text))
        return false;
    HANDLE listing = FindFirstFileExW(pattern.text, FindExInfoBasic, &entry, FindExSearchNameMatch, NULL, 0);
    if (listing == INVALID_HANDLE_VALUE)
        return GetLastError() == ERROR_FILE_NOT_FOUND || rf_win32_fail(); /* an empty drive has no "." */
    bool ok = true;
    do {
        WideCharToMultiByte(CP_UTF8, 0, entry.cFileName, -1, text, sizeof text, NULL, NULL);
        if (strcmp(text, ".") != 0 && strcmp(text, "..") != 0)
            ok = visit(context, text);
    } while (ok && FindNextFileW(listing, &entry));
    ok = ok && (GetLastError() == ERROR_NO_MORE_FILES || rf_win32_fail());
    FindClose(listing);
    return ok;
}

bool rf_fs_make_folder(const char *path, unsigned mode)
{
    rf_wide_path wide;
    bool is_private = !(mode & 077);
    SECURITY_ATTRIBUTES *access = is_private ? rf_private_access() : NULL;
    if ((is_private && !access) || !rf_wide_path_of(&wide, path))
        return false;
    return CreateDirectoryW(wide.text, access) || rf_win32_fail();
}

bool rf_fs_make_link(const char *target, const char *path)
{
    rf_path backslashed;
    rf_wide_path link, wide_target;
    snprintf(backslashed.text, sizeof backslashed.text, "%s", target);
    replace_all(backslashed.text, '/', '\\');
    if (!rf_wide_path_of(&link, path))
        return false;
    if (!MultiByteToWideChar(CP_UTF8, 0, backslashed.text, -1, wide_target.text, RF_MAX_PATH) ||
        !CreateSymbolicLinkW(link.text, wide_target.text, SYMBOLIC_LINK_FLAG_ALLOW_UNPRIVILEGED_CREATE))
        return rf_win32_fail();
    rf_file_info info;
    return rf_fs_own_info(path, &info); /* Wine reports success, and does nothing */
}

/* Replaces even a file that is open, in one step. Only NTFS can do that. */
static bool rename_as_posix(const char *from, const rf_wide_path *to)
{
    enum { REPLACE_IF_EXISTS = 1, POSIX_SEMANTICS = 2, FILE_RENAME_INFO_EX = 22 };
    struct {
        DWORD flags;
        HANDLE root;
        DWORD name_bytes;
        rf_wide_path name;
    } request = {REPLACE_IF_EXISTS | POSIX_SEMANTICS, NULL, (DWORD)(wcslen(to->text) * sizeof(wchar_t)), *to};
    HANDLE file = open_entry(from, DELETE, FILE_FLAG_OPEN_REPARSE_POINT);
    if (!file)
        return false;
    bool ok =
        SetFileInformationByHandle(file, (FILE_INFO_BY_HANDLE_CLASS)FILE_RENAME_INFO_EX, &request, sizeof request);
    CloseHandle(file);
    return ok;
}

/* A file that is mapped, or open on another file system, cannot be replaced, but it can be renamed. */
static bool rename_in_two_steps(const rf_wide_path *from, const rf_wide_path *to, const char *to_path)
{
    char aside_path[RF_MAX_PATH + 16];
    rf_wide_path aside;
    rf_file_info info;
    if (!rf_fs_own_info(to_path, &info) || info.kind == RF_FILE_FOLDER)
        return false;
    snprintf(aside_path, sizeof aside_path, "%s.tmp-%06x", to_path, (unsigned)rf_system_random() & 0xffffff);
    if (!rf_wide_path_of(&aside, aside_path) || !MoveFileExW(to->text, aside.text, 0))
        return false;
    if (!MoveFileExW(from->text, to->text, 0)) {
        MoveFileExW(aside.text, to->text, 0);
        return false;
    }
    rf_fs_delete(aside_path);
    return true;
}

bool rf_fs_rename(const char *from, const char *to)
{
    enum { N_TRIES = 10, PAUSE_MS = 50 }; /* a virus scanner may hold a new file for a moment */
    rf_wide_path wide_from, wide_to;
    if (!rf_wide_path_of(&wide_from, from) || !rf_wide_path_of(&wide_to, to))
        return false;
    for (int n_tries = 1; !MoveFileExW(wide_from.text, wide_to.text, MOVEFILE_REPLACE_EXISTING); n_tries++) {
        DWORD error = GetLastError();
        bool is_in_use = error == ERROR_ACCESS_DENIED || error == ERROR_SHARING_VIOLATION;
        if (is_in_use && (rename_as_posix(from, &wide_to) || rename_in_two_steps(&wide_from, &wide_to, to)))
            break;
        SetLastError(error);
        if (!is_in_use || n_tries == N_TRIES)
            return rf_win32_fail();
        Sleep(PAUSE_MS);
    }
    return true;
}

bool rf_fs_delete(const char *path)
{
    rf_wide_path wide;
    if (!rf_wide_path_of(&wide, path))
        return false;
    if (DeleteFileW(wide.text))
        return true;
    /* A mapped file can only be marked, to go when its last user does. This does not open a folder. */
    HANDLE file = CreateFileW(wide.text, DELETE, RF_SHARE_ALL, NULL, OPEN_EXISTING,
                              FILE_FLAG_DELETE_ON_CLOSE | FILE_FLAG_OPEN_REPARSE_POINT, NULL);
    return file == INVALID_HANDLE_VALUE ? rf_win32_fail() : CloseHandle(file);
}

bool rf_fs_delete_folder(const char *path)
{
    rf_wide_path wide;
    rf_file_info info;
    if (!rf_fs_own_info(path, &info) || !rf_wide_path_of(&wide, path))
        return false;
    errno = ENOTDIR;
    return info.kind == RF_FILE_FOLDER && (RemoveDirectoryW(wide.text) || rf_win32_fail()); /* it would remove a link */
}

bool rf_fs_set_modified(const char *path, int64_t unix_ms)
{
    uint64_t ticks = (uint64_t)unix_ms * (RF_TICKS_PER_S / 1000) + RF_UNIX_EPOCH_TICKS;
    HANDLE file = open_entry(path, FILE_WRITE_ATTRIBUTES, FILE_FLAG_OPEN_REPARSE_POINT);
    if (!file)
        return false;
    bool ok = SetFileTime(file, NULL, NULL, &(FILETIME){(DWORD)ticks, (DWORD)(ticks >> 32)}) || rf_win32_fail();
    CloseHandle(file);
    return ok;
}

bool rf_fs_set_mode(const char *path, unsigned mode)
{
    (void)path, (void)mode;
    return true;
}
